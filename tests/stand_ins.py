"""What stands in for the flash kernel on a CPU."""

import torch
from helpers import dense_attention


def documented_flash_kernel(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, *, scale, window_size):
    """The flash kernel needs a GPU. Here its documented behaviour stands in, with torch 2.11's signature."""
    assert cu_seq_q.dtype == cu_seq_k.dtype == torch.int32
    assert (max_q, max_k) == (cu_seq_q.diff().max(), cu_seq_k.diff().max())
    assert (len(query), len(key)) == (cu_seq_q[-1], cu_seq_k[-1])
    assert query.stride(-1) == key.stride(-1) == value.stride(-1) == 1
    assert window_size == (-1, 0) or min(window_size) >= max_k
    outputs = []
    for q0, q1, k0, k1 in zip(cu_seq_q, cu_seq_q[1:], cu_seq_k, cu_seq_k[1:]):
        mask = (torch.arange(k0 - k1, 0) <= torch.arange(q0 - q1, 0)[:, None]) | (window_size != (-1, 0))
        outputs.append(dense_attention(query[q0:q1].float(), key[k0:k1].float(), value[k0:k1].float(), scale, mask))
    return torch.cat(outputs).to(query.dtype)
