"""The op lists: one table for all devices. To add an op, add its name to a list.

A name covers every spelling of the op: function, method, operator and in-place form. An op in no list runs in fp32.
Ops in ALLOW, FOLLOW and PROMOTE must have fp16 and bf16 kernels on both CPU and CUDA.
"""

from __future__ import annotations


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


RECURRENT = _names("lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")

ATTENTION = _names("scaled_dot_product_attention multi_head_attention_forward")

# Sums of products of two or more tensors, with no bias.
PRODUCTS = _names("matmul mm bmm einsum tensordot inner")

# The same, added to their first operand.
ADDS_A_PRODUCT = _names("addmm addmv addbmm baddbmm")

MATRIX_PRODUCTS = PRODUCTS | ADDS_A_PRODUCT | _names("linear mv chain_matmul linalg_multi_dot linalg_vecdot")

# Run in half: matrix units make them faster, and they accumulate in fp32.
ALLOW = (
    RECURRENT
    | ATTENTION
    | MATRIX_PRODUCTS
    | _names("""
    bilinear addr grouped_mm _grouped_mm
    conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d conv_tbc convolution _convolution
""")
)

# torch's own low-level products and attention kernels. Each takes only certain dtypes, and some mix them with FP8 or
# with fp32 statistics, so they are tried as extension ops are, but in half first.
KERNELS = _names("""
    _scaled_mm _scaled_mm_v2 _scaled_grouped_mm _scaled_grouped_mm_v2 _weight_int4pack_mm _weight_int8pack_mm
    _cslt_sparse_mm _sparse_semi_structured_mm _sparse_semi_structured_addmm _sparse_semi_structured_linear
    _flash_attention_forward _flash_attention_backward _cudnn_attention_forward _cudnn_attention_backward
    _efficient_attention_forward _efficient_attention_backward
    _scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_backward
    _scaled_dot_product_cudnn_attention _scaled_dot_product_cudnn_attention_backward
    _scaled_dot_product_efficient_attention _scaled_dot_product_efficient_attention_backward
""")

REDUCTIONS = _names("""
    sum nansum mean nanmean prod cumsum cumprod logsumexp logcumsumexp var std var_mean std_mean trace dot vdot
    norm frobenius_norm nuclear_norm linalg_norm linalg_vector_norm linalg_matrix_norm normalize renorm
    dist cdist pdist pairwise_distance cosine_similarity lp_pool1d lp_pool2d lp_pool3d
""")

SCATTERS = _names("index_add scatter_add scatter_reduce index_reduce")

PERIODIC = _names("sin cos tan sinc remainder fmod polar")

NORMS = _names("layer_norm rms_norm group_norm")

LOSSES = _names("""
    cross_entropy cross_entropy_loss nll_loss nll_loss2d nll_loss_nd binary_cross_entropy
    binary_cross_entropy_with_logits kl_div mse_loss l1_loss smooth_l1_loss huber_loss poisson_nll_loss
    gaussian_nll_loss ctc_loss cosine_embedding_loss hinge_embedding_loss margin_ranking_loss multi_margin_loss
    multilabel_margin_loss multilabel_soft_margin_loss soft_margin_loss triplet_margin_loss
    triplet_margin_with_distance_loss log_softmax log_sigmoid logsigmoid gumbel_softmax
""")

STEEP = _names("""
    exp exp2 expm1 log log2 log10 log1p logit xlogy logaddexp acos asin acosh atanh erfinv erfc
""")

# Run in fp32, by reason.
DENY = {
    "a loss needs fp32's range and digits": LOSSES,
    "a long reduction loses digits or overflows": REDUCTIONS | SCATTERS,
    "a steep function magnifies rounding": STEEP,
    "a periodic function needs all its argument's bits": PERIODIC,
    "its statistics and gradients are long sums": NORMS | _names("native_layer_norm local_response_norm"),
    "its gradient is summed in place, in the input's dtype": _names("""
        interpolate grid_sample grid_sampler affine_grid embedding_bag
        upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d
        upsample_bicubic2d upsample_trilinear3d
    """),
    "the result leaves torch, or feeds a sampler": _names("numpy __array__ multinomial normal"),
}

# Run in fp32 when the half type is fp16. bf16 has fp32's range, so there they follow their inputs.
DENY_FP16 = {
    "the result or its gradient can leave fp16's range": _names("""
        pow square sqrt rsqrt reciprocal sinh cosh softplus softmax softmin atan2
    """),
}

# Activations that round to exactly 0 or 1 in half. They follow their input unless a loss or an output reads them.
SATURATING = _names("sigmoid tanh softmax softmin")

# Safe in either type: they run in the dtype that arrives.
FOLLOW = SATURATING | _names("""
    relu relu6 leaky_relu elu selu celu gelu silu mish glu hardtanh hardswish hardsigmoid hardshrink softshrink
    softsign tanhshrink threshold erf atan asinh abs neg positive sign sgn floor ceil round trunc nan_to_num
    dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout feature_dropout native_dropout
    max_pool1d max_pool2d max_pool3d max_pool1d_with_indices max_pool2d_with_indices max_pool3d_with_indices
    adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d avg_pool1d avg_pool2d
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d pixel_shuffle pixel_unshuffle channel_shuffle
    pad constant_pad_nd roll flip fliplr flipud rot90 repeat repeat_interleave tile tril triu diag diag_embed
    gather index_select take_along_dim masked_select amax amin aminmax topk sort
""")

# Ops of several inputs: half if all are half, else fp32.
PROMOTE = _names("""
    add sub mul div addcmul addcdiv lerp maximum minimum max min clamp clamp_min clamp_max outer cross prelu
    eq ne lt le gt ge equal isclose allclose where masked_fill masked_scatter index_fill fill
    cat stack hstack vstack dstack scatter index_put index_copy slice_scatter select_scatter pad_sequence diff
    meshgrid
""")

# Of those, the ones that torch promotes inside the kernel, so that a cast would only add a copy.
PROMOTES_ITSELF = _names("add sub mul div maximum minimum eq ne lt le gt ge cat stack copy")

# torch would round an integer operand of these to a half one's dtype.
TAKES_INTEGERS = _names("""
    add sub mul div addcmul addcdiv outer cat stack hstack vstack dstack where maximum minimum eq ne lt le gt ge
""")

# Input and output keep their dtype; weights, statistics and arithmetic are fp32.
BATCHNORM = _names("batch_norm native_batch_norm instance_norm")

# They read rows of a table, and their gradient adds rows up.
LOOKUP = _names("embedding getitem index")

# The author's own casts.
CAST = _names("to type type_as float half bfloat16")

# They make numbers from nothing, in a dtype that is often copied from an activation.
FACTORY = _names("""
    arange linspace logspace tensor as_tensor scalar_tensor new_tensor full full_like new_full
    rand randn rand_like randn_like
""")

# Their result has the numbers of their first operand, and may share its memory. torch's schemas name the other views.
VIEWS = _names("""
    view reshape reshape_as view_as flatten unflatten ravel squeeze unsqueeze expand expand_as broadcast_to
    broadcast_tensors permute transpose t T mT H mH swapaxes swapdims movedim moveaxis adjoint narrow select unbind
    chunk split split_with_sizes tensor_split hsplit vsplit dsplit unsafe_chunk unsafe_split diagonal as_strided unfold
    slice alias atleast_1d atleast_2d atleast_3d real conj resolve_conj resolve_neg contiguous detach pin_memory
    _unsafe_view to_dense values coalesce data requires_grad cpu cuda getitem _get_data_attr
""")

# The same numbers, in memory of their own.
COPIES = _names("clone _to_copy lift_fresh_copy")

# Never cast: views (a cast would break the alias), copies, and calls that compute nothing.
INERT = (
    (VIEWS - {"view", "getitem"})
    | COPIES
    | _names("""
    size stride dim numel storage_offset is_contiguous is_floating_point is_complex is_leaf is_conj is_neg is_signed
    is_inference is_pinned is_set_to is_same_size is_nonzero is_coalesced element_size get_device result_type
    item isnan isinf isfinite isposinf isneginf any all nonzero argwhere count_nonzero argmax argmin argsort
    logical_and logical_or logical_not logical_xor one_hot
    empty empty_like empty_strided zeros zeros_like ones ones_like eye new_empty new_empty_strided new_zeros new_ones
    retain_grad record_stream set resize resize_as sym_size sym_numel sym_stride
    _pack_padded_sequence _pad_packed_sequence _cudnn_rnn_flatten_weight _assert_async _assert_tensor_metadata
    _make_dual _unpack_dual _is_all_true _is_any_true
    batch_norm_stats batch_norm_elemt batch_norm_gather_stats_with_counts batch_norm_backward_reduce
    batch_norm_backward_elemt
""")
)

# What the passes need to know of some listed ops.

# They apply weights to data.
LAYERS = ALLOW | NORMS | BATCHNORM | _names("embedding embedding_bag")

DROPOUTS = frozenset(name for name in FOLLOW if "dropout" in name)

# Each of their results may be a view of one operand.
VIEWS_OF_EACH = _names("broadcast_tensors meshgrid atleast_1d atleast_2d atleast_3d")

# They are no views, but give back their operand itself where there is nothing to do.
MAY_RETURN_INPUT = DROPOUTS | _names("positive as_tensor meshgrid")

# Their result is as much the author's fp32 as their operands are.
RESCALING = _names("mul div neg normalize")

# What they make of weights is still a weight, which O2 casts where it meets a half activation.
ASSEMBLING = _names("add sub mul neg cat stack repeat repeat_interleave tile pad index_select gather dropout")

# Each of their operands ends up in the result as it is.
JOINS = _names("cat stack hstack vstack where setitem index_put copy")

# They put one number, as it is, into their result.
FILLS = _names("masked_fill where index_fill fill setitem")

COMPARISONS = _names("eq ne lt le gt ge")

# Weighted sums of their input's elements.
AVERAGES = _names("""
    sum nansum mean nanmean avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d
""")

# What may lie between attention's scores and their scaling.
MASKING = _names("add sub masked_fill where tril triu cat")

# Frequencies are often stored through these.
REPARAMETRIZING = _names("exp exp2 pow reciprocal neg abs softplus")

# In place, they add to their destination.
ACCUMULATING = ADDS_A_PRODUCT | _names("add sub addcmul addcdiv addr")

# Views of a part. The gradients of different parts do not overlap.
SLICING = _names("getitem select narrow")

# What GELU and SiLU are written with. No clamp and no `where`, which could differ only where they are not tried.
S_CURVES = _names("erf tanh sigmoid")
SMOOTH = S_CURVES | _names("add sub mul div neg pow square sqrt")

IMAGE_CONVOLUTIONS = _names("conv2d conv_transpose2d")

# They give the same numbers for contiguous and for channels-last images, and keep the layout.
LAYOUT_BLIND = _names("""
    relu relu6 leaky_relu elu gelu silu mish hardtanh hardswish hardsigmoid sigmoid tanh add sub mul div
    max_pool2d avg_pool2d adaptive_avg_pool2d batch_norm cat interpolate dropout2d
""")

# Extension ops that compute an op of the lists, from the same arguments.
STAND_INS = {"transformers::grouped_mm_fallback": "grouped_mm"}

# Other names for ops in the lists.
ALIASES = {
    "absolute": "abs", "arccos": "acos", "arccosh": "acosh", "arcsin": "asin", "arcsinh": "asinh", "arctan": "atan",
    "arctan2": "atan2", "arctanh": "atanh", "clip": "clamp", "concat": "cat", "concatenate": "cat", "divide": "div",
    "true_divide": "div", "truediv": "div", "floordiv": "floor_divide", "mod": "remainder", "multiply": "mul",
    "subtract": "sub", "rsub": "sub", "negative": "neg", "pos": "positive", "fix": "trunc", "ger": "outer",
    "greater": "gt", "greater_equal": "ge", "less": "lt", "less_equal": "le", "not_equal": "ne",
    "linalg_matmul": "matmul", "linalg_cross": "cross", "special_expit": "sigmoid", "special_softmax": "softmax",
    "special_log_softmax": "log_softmax", "_softmax": "softmax", "_log_softmax": "log_softmax",
    "_threshold": "threshold", "row_stack": "vstack", "spmm": "mm", "dsmm": "mm", "saddmm": "sspaddmm", "hsmm": "hspmm",
}  # fmt: skip
