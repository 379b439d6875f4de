"""The ops that are also methods of a Tensor, for type checkers. `declare.op` sets the real ones."""

from .. import _ops


class TensorMethods:
    concat = staticmethod(_ops.concat)
    abs = _ops.abs
    add = _ops.add
    amax = _ops.amax
    amin = _ops.amin
    ceil = _ops.ceil
    clone = _ops.clone
    cos = _ops.cos
    cumprod = _ops.cumprod
    cumsum = _ops.cumsum
    div = _ops.div
    exp = _ops.exp
    exp2 = _ops.exp2
    expand_clone = _ops.expand_clone
    expm1 = _ops.expm1
    floor = _ops.floor
    fmod = _ops.fmod
    gather = _ops.gather
    gcd = _ops.gcd
    gelu = _ops.gelu
    index_add = _ops.index_add
    index_add_ = _ops.index_add_
    log = _ops.log
    log10 = _ops.log10
    log2 = _ops.log2
    logical_not = _ops.logical_not
    matmul = _ops.matmul
    maximum = _ops.maximum
    mul = _ops.mul
    neg = _ops.neg
    permute = _ops.permute
    reciprocal = _ops.reciprocal
    relu = _ops.relu
    remainder = _ops.remainder
    reshape = _ops.reshape
    round = _ops.round
    rsqrt = _ops.rsqrt
    scatter = _ops.scatter
    scatter_ = _ops.scatter_
    scatter_update = _ops.scatter_update
    sigmoid = _ops.sigmoid
    sin = _ops.sin
    softmax = _ops.softmax
    sqrt = _ops.sqrt
    sub = _ops.sub
    sum = _ops.sum
    topk = _ops.topk
    transpose = _ops.transpose
    tril = _ops.tril
    triu = _ops.triu
    trunc = _ops.trunc
    unsqueeze = _ops.unsqueeze
    view = _ops.view
