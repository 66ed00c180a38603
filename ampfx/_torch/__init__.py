"""Every private torch name that ampfx uses, by subject, for torch 2.11 to 2.14.

Nothing here changes torch. It edits only objects that ampfx made for itself, such as its own Dynamo callback.
"""
