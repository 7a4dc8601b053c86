"""The Triton kernels that PyTorch generates for our flex_attention, obtained with no GPU.

Tensors on the meta device take the GPU's path through the compiler, which is stopped once it has
written a kernel's source.
"""

from importlib import import_module
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor import exc
from torch._inductor.choices import InductorChoices
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime import hints, triton_heuristics
from torch._inductor.template_heuristics.triton import CUDAConfigHeuristic
from torch._inductor.utils import fresh_cache
from torch._inductor.virtualized import V
from torch.nn.attention import flex_attention as library

from forkwise.models.attention import flex
from tests.triton_tools import compiled_for, target, triton

_LOWERING = import_module("torch._inductor.kernel.flex.flex_attention")


def generated_kernels(run, capability):
    """Call `run`, which attends on meta tensors, and return the kernel of each of its passes."""
    found = []

    def template(num_stages, num_warps, triton_meta, **_):
        def record(function):
            options = {"num_stages": num_stages, "num_warps": num_warps}
            found.append(SimpleNamespace(function=function, meta=triton_meta, options=options))
            return function

        return record

    def stop(*args, **kwargs):
        raise NotImplementedError

    def lower(module, inputs):
        mode = torch._guards.detect_fake_mode(inputs)
        graph = GraphLowering(module, inputs, shape_env=mode.shape_env)
        before = len(found)
        with V.set_fake_mode(mode), V.set_graph_handler(graph):
            try:
                graph.run(*inputs)
            except exc.LoweringException:
                if len(found) == before:
                    raise
        values = [node and node.meta["val"] for node in module.graph.output_node().args[0]]
        return make_boxed_func(lambda *_: [None if x is None else _like(x) for x in values])

    backend = aot_autograd(fw_compiler=lower, decompositions=select_decomp_table())
    device = hints.DeviceProperties("cuda", 0, 100, capability)
    torch._dynamo.reset()
    compiled = torch.compile(library.flex_attention, backend=backend, dynamic=False)
    with (
        compiled_for(capability),
        patch.object(GraphLowering, "has_feature", lambda *_: False),
        fresh_cache(),
        patch.object(_LOWERING, "autotune_select_algorithm", stop),
        patch.object(flex, "_kernel", lambda: compiled),
        patch.object(library, "_validate_device", lambda *_: None),
        patch.object(torch.cuda, "get_device_capability", lambda *_: divmod(capability, 10)),
        patch.object(InductorChoices, "get_config_heuristics", lambda *_: CUDAConfigHeuristic()),
        patch.object(hints.DeviceProperties, "create", lambda _: device),
        patch.object(triton_heuristics, "template", template),
    ):
        run()
    return found


def compile_for(kernel, capability):
    signature = kernel.meta["signature"]
    # On a GPU every argument is an aligned tensor, which lets loads be pipelined in shared memory.
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(signature))}
    source = triton.compiler.ASTSource(kernel.function, signature, {}, aligned)
    return triton.compile(source, target(capability), kernel.options)


def _like(value):
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
