"""A pretend GPU: tensors that say they are on another device, compute on the CPU, and refuse what CUDA refuses.

They do not mix with the CPU's tensors, numpy cannot read them, and a file of them loads only with `map_location`.
Its type is not "cuda", so the code that asks for that, to turn on CUDA graphs or name the card, is not reached.
Importing this registers the device for good, through torch's private API, so it needs a process of its own.
"""

import sys
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

torch.utils.backend_registration._setup_privateuseone_for_python_backend("pretend")
GPU, CPU = torch.device("pretend", 0), torch.device("cpu")
aten = torch.ops.aten

# torch.save records where each storage was. Ours were on a card that torch.load will not find.
torch.serialization.register_package(0, lambda storage: getattr(storage, "location", None), lambda *_: None)


class OnGpu(torch.Tensor):
    """Has no data of its own. `held` is the CPU's tensor that stands in for the card's memory."""

    is_cuda = True
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        layout = held.shape, held.stride(), held.storage_offset()
        with torch.inference_mode(held.is_inference()):
            tensor = cls._make_wrapper_subclass(cls, *layout, dtype=held.dtype, device=GPU)
        tensor.held = held
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return compute(operator, args, kwargs or {})

    def __format__(self, spec):
        return format(self.held, spec)  # torch formats a scalar as a number only if it is of no subclass

    def __deepcopy__(self, memo):
        twin = self.detach().clone()
        return torch.nn.Parameter(twin, self.requires_grad) if isinstance(self, torch.nn.Parameter) else twin

    def __reduce_ex__(self, protocol):
        self.held.untyped_storage().location = "cuda:0"
        return self.held.__reduce_ex__(protocol)


def refuse_to_mix(operator, tensors):
    """CUDA takes a CPU's tensor only as a scalar, as an index, or to copy it."""
    first, *others = tensors
    if operator.overloadpacket is aten.copy_:
        return
    if operator.overloadpacket is aten.index and isinstance(first, OnGpu):
        return
    if operator.overloadpacket is aten.index_put_ and isinstance(first, OnGpu):
        tensors = others[-1:]  # the values
    if any(tensor.ndim and not isinstance(tensor, OnGpu) for tensor in tensors):
        raise RuntimeError(f"{operator} got tensors on both devices")


def compute(operator, args, kwargs):
    """Run an operator on the held tensors, and put its results on the device where CUDA would leave them."""
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    on_gpu = any(isinstance(tensor, OnGpu) for tensor in tensors)
    if on_gpu:
        refuse_to_mix(operator, tensors)
    if kwargs.get("device"):
        on_gpu = kwargs["device"] != CPU
        kwargs = kwargs | {"device": CPU}
    inputs = {id(getattr(tensor, "held", tensor)): tensor for tensor in tensors}

    def placed(result):
        if id(result) in inputs:  # the operator worked in place
            return inputs[id(result)]
        return OnGpu(result) if on_gpu else result

    args, kwargs = tree_map_only(OnGpu, lambda tensor: tensor.held, (args, kwargs))
    return tree_map_only(torch.Tensor, placed, operator(*args, **kwargs))


class Dispatcher(TorchDispatchMode):
    """Sees every operator, and so also those that make a tensor on the device or move one there."""

    products_on_gpu = products_on_cpu = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator._can_decompose() and torch.is_inference_mode_enabled():  # there, `to` and its like arrive whole
            with self:
                return operator.decompose(*args, **kwargs or {})
        if operator.overloadpacket in (aten.mm, aten.addmm):
            self.products_on_gpu += isinstance(args[0], OnGpu)
            self.products_on_cpu += not isinstance(args[0], OnGpu)
        return compute(operator, args, kwargs or {})


class TorchWithGpu:
    """What our modules see as `torch`. Its "cuda" is the pretend device."""

    def __getattr__(self, name):
        return getattr(torch, name)

    def device(self, name):
        return GPU if name == "cuda" else torch.device(name)


@contextmanager
def pretend_gpu():
    """Within this, the scripts and the commands find a GPU. They must use it for every matrix product."""
    ours = [module for name, module in sys.modules.items() if name.endswith("_atari") or "cleanrl_style" in name]
    cuda = {"is_available": True, "device_count": 0, "is_current_stream_capturing": False}
    with ExitStack() as stack:
        for module in ours:
            if hasattr(module, "torch"):
                stack.enter_context(mock.patch.object(module, "torch", TorchWithGpu()))
        for function, answer in cuda.items():
            stack.enter_context(mock.patch.object(torch.cuda, function, return_value=answer))
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))  # the dispatcher is this thread's
        dispatcher = stack.enter_context(Dispatcher())
        yield
    assert dispatcher.products_on_gpu and not dispatcher.products_on_cpu
