"""Private. The op lists, and the rules that give one call its dtype. The passes and the scope share them."""
