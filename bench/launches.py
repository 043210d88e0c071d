"""The kernel launches in one decode layer of Qwen2.5-VL-3B, read from the code that Inductor writes for an H100.

    python -m bench.launches

It needs no GPU, and runs nothing: the tensors have no data, and torch is told that it has the card. That takes private
names of torch 2.14. cuBLAS may split a product into two kernels, which this cannot see.
"""

import inspect
import re
from collections.abc import Callable
from contextlib import ExitStack, suppress
from unittest.mock import Mock, patch

import torch
from torch._dynamo.exc import TorchDynamoException
from torch._inductor.graph import GraphLowering
from torch._subclasses.fake_tensor import FakeTensorMode
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VLDecoderLayer

from engine import decode_kernel, layers, patches
from engine.joining import Joined
from engine.switches import COMPILING, ON
from tests.random_models import qwen

ROWS = 112


def as_an_h100() -> ExitStack:
    card = Mock(major=9, minor=0, multi_processor_count=132, warp_size=32, total_memory=85 * 10**9, gcnArchName="")
    card.configure_mock(name="NVIDIA H100", regs_per_multiprocessor=2**16, max_threads_per_multi_processor=2048)
    card.configure_mock(max_threads_per_block=1024, L2_cache_size=50 * 2**20)
    interface = "torch._dynamo.device_interface.CudaInterface"
    answers = {
        "get_device_properties": (card, ["torch.cuda", interface, f"{interface}.Worker"]),
        "current_device": (0, ["torch.cuda", interface, f"{interface}.Worker"]),
        "get_device_capability": ((9, 0), ["torch.cuda"]),
        "get_compute_capability": (90, [interface]),
        "is_bf16_supported": (True, ["torch.cuda", interface]),
        "has_triton": (True, ["torch.utils._triton", "torch._inductor.scheduler"]),
        "triton_hash_with_backend": ("", ["torch.utils._triton"]),
    }
    stack = ExitStack()
    for name, (answer, owners) in answers.items():
        for owner in owners:
            stack.enter_context(patch(f"{owner}.{name}", return_value=answer))
    runs_no_kernel = {"shape_padding": False, "joint_graph_constant_folding": False, "compile_threads": 1}
    stack.enter_context(torch._inductor.config.patch(runs_no_kernel | {"force_disable_caches": True}))
    return stack


def launches(call_compiled: Callable[[], object]) -> list[str]:
    found = []

    def read_code(graph: GraphLowering) -> None:
        code = graph.codegen()[0].value
        vectors = [name for name, box in graph.graph_inputs_original.items() if len(box.get_size()) == 1]
        for name, first_argument in re.findall(r"^ +(triton_\w+|extern_kernels\.\w+)(?:\.run)?\((\w+)", code, re.M):
            if name.endswith("addmm") and first_argument not in vectors:  # cuBLAS adds only a bias without a copy
                found.append("a copy of the residual")
            found.append(name)
        raise NotImplementedError("there is no GPU to load it on")

    with patch.object(GraphLowering, "compile_to_module", read_code), suppress(TorchDynamoException):
        call_compiled()
    assert found, "the compiler wrote no code"
    return found


def tensor(*shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device="cuda:0")


@torch.no_grad()
def main() -> None:
    text = qwen("qwen2_5_vl", true_size=True)[0].text_config
    with torch.device("meta"):
        layer = Qwen2_5_VLDecoderLayer(text, 0)
    patches.install(layer)
    width, size = text.hidden_size, layer.self_attn.head_dim
    qkv_width = width + 2 * text.num_key_value_heads * size
    ON[COMPILING] = True
    with as_an_h100(), FakeTensorMode(allow_non_fake_inputs=True):
        for name, weight in list(layer.named_parameters()):
            owner, _, attribute = name.rpartition(".")
            setattr(layer.get_submodule(owner), attribute, torch.nn.Parameter(tensor(*weight.shape)))
        qkv = Joined(torch.nn.Parameter(tensor(qkv_width, width)), torch.nn.Parameter(tensor(qkv_width)))
        gate_up = Joined(torch.nn.Parameter(tensor(2 * text.intermediate_size, width)), None)
        rotation = tensor(ROWS, 1, size), tensor(ROWS, 1, size)
        names = launches(lambda: layers.before_attention(layer, tensor(ROWS, width), rotation, qkv))
        names += re.findall(r"^ +(\w+)\[.*\]\(", inspect.getsource(decode_kernel.attend), re.M)
        names += launches(lambda: layers.after_attention(layer, tensor(ROWS, width), tensor(ROWS, width), gate_up))
    print(*names, f"{len(names)} launches", sep="\n")


if __name__ == "__main__":
    main()
