import functools
import subprocess
import sys
import threading

import pytest

import gpu_mat

torch = pytest.importorskip("torch")
nn = torch.nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 4)
        self.norm = nn.BatchNorm1d(4)
        self.again = self.norm
        self.head = nn.Linear(4, 11, bias=False)
        self.head.weight = self.embed.weight
        scale = nn.Parameter(torch.randn(()))
        self.first, self.second = scale, scale
        self.unused = nn.Parameter(torch.zeros(0, 2))
        self.register_buffer("ramp", torch.linspace(0, 1, 4), persistent=False)
        self.rate = torch.linspace(0, 1, 3)[1].item()

    def forward(self, ids):
        return self.head(self.norm(self.embed(ids) + self.ramp)) * self.second * self.rate


@pytest.fixture
def trained(device):
    net = Net()
    net(torch.arange(11))
    return net.to("cpu" if device == "host" else device).eval()


def shared(net, without=()):
    """Moved, since a reader of this process's own memory would be given a copy."""
    tensors = {k: v for k, v in net.state_dict().items() if k not in without}
    return gpu_mat.loads(gpu_mat.dumps(tensors, move=True))


@pytest.mark.parametrize("without", [(), ("head.weight", "first"), ("embed.weight", "norm.bias")])
def test_the_module_computes_the_same_on_the_shared_memory(trained, without):
    weights = shared(trained, without)
    net = gpu_mat.torch.attach(Net, weights)
    ids = torch.tensor([3, 1, 4], device=trained.ramp.device)

    assert torch.equal(net(ids), trained(ids))
    assert net.head.weight is net.embed.weight and net.first is net.second
    assert not net.training and not net(ids).requires_grad
    assert {it.device for it in [*net.parameters(), *net.buffers()]} == {ids.device}
    addresses = {torch.from_dlpack(mat).data_ptr() for mat in weights.values()}
    assert all(it.data_ptr() in addresses for it in net.state_dict().values() if it.numel())
    assert net.state_dict().keys() == trained.state_dict().keys()


def test_the_module_keeps_the_memory_and_takes_its_type(trained):
    net = gpu_mat.torch.attach(Net, shared(trained.bfloat16()))
    others = [gpu_mat.share(torch.zeros_like(trained.embed.weight), ttl=0) for _ in range(8)]
    assert others and net.embed.weight.dtype == torch.bfloat16
    assert torch.equal(net.embed.weight, trained.embed.weight)


def test_parameters_are_not_initialised_but_those_of_other_threads_are():
    made = []

    def build():
        thread = threading.Thread(target=lambda: made.append(nn.Linear(1, 1)))
        thread.start()
        thread.join()
        state, layer = torch.get_rng_state(), nn.Linear(2, 3, bias=False)
        assert layer.weight.is_meta and torch.equal(state, torch.get_rng_state())
        return layer

    gpu_mat.torch.attach(build, {"weight": torch.ones(3, 2)})
    with pytest.raises(ZeroDivisionError):
        gpu_mat.torch.attach(lambda: 1 / 0, {})
    assert not made[0].weight.is_meta and not nn.Linear(1, 1).weight.is_meta


def test_every_fault_is_named_at_once(trained):
    weights = shared(trained, ["norm.running_var", "again.running_var"])
    weights |= {"unused": torch.zeros(5), "old.mask": torch.zeros(1), "first": trained.first + 1}
    with pytest.raises(ValueError) as error:
        gpu_mat.torch.attach(Net, weights)
    for line in [
        "missing: norm.running_var or again.running_var",
        "unexpected: old.mask",
        "misshapen: unused is (5,) and not (0, 2)",
        "not equal: first and second",
    ]:
        assert line in str(error.value)


def test_extra_names_can_be_ignored_and_a_batch_counter_left_out(trained):
    counters = ["norm.num_batches_tracked", "again.num_batches_tracked"]
    weights = shared(trained, counters) | {"old.mask": None}
    assert gpu_mat.torch.attach(Net, weights, ignore=["*.mask"]).norm.num_batches_tracked == 0


def test_a_buffer_that_was_computed_from_a_parameter_is_refused():
    def build():
        layer = nn.Linear(1, 1, bias=False)
        layer.register_buffer("twice", layer.weight.detach() * 2, persistent=False)
        return layer

    with pytest.raises(ValueError, match="no value.*Linear.twice"):
        gpu_mat.torch.attach(build, {"weight": torch.ones(1, 1)})


def closure(value):
    return lambda: value


KEEPERS = {
    "view": lambda net: closure(net.layer.weight.T[1:]),
    "data": lambda net: functools.partial(torch.clone, net.layer.weight.data[1]),
    "list": lambda net: [net.layer.weight].pop,
    "buffer": lambda net: net.ramp[1:].clone,
    "original": lambda net: net.original.detach,
}


@pytest.mark.parametrize("keep", KEEPERS)
def test_what_a_module_keeps_of_a_parameter_shows_the_weights(keep, device):
    class Keeping(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.scale = nn.Linear(3, 2), (scale := nn.Parameter(torch.rand(2)))
            self.register_buffer("ramp", torch.rand(3))
            if keep == "original":
                vars(self)["original"] = scale
            self.kept = KEEPERS[keep](self)

    trained = Keeping()
    tensors = {
        k: v.to("cpu" if device == "host" else device) for k, v in trained.state_dict().items()
    }
    net = gpu_mat.torch.attach(Keeping, gpu_mat.loads(gpu_mat.dumps(tensors, move=True)))
    kept = net.kept()
    assert kept.device == net.scale.device and not kept.requires_grad
    assert torch.equal(kept.cpu(), trained.kept())


@pytest.mark.parametrize(
    "name", ["swin_tiny_patch4_window7_224", "swinv2_tiny_window8_256", "vit_tiny_r_s16_p8_224"]
)
def test_a_constructor_may_run_layers_and_ask_for_their_device(name):
    build = functools.partial(pytest.importorskip("timm").create_model, name)
    plain = build().eval()
    pixels = torch.rand(1, *plain.default_cfg["input_size"])
    assert torch.equal(gpu_mat.torch.attach(build, plain.state_dict())(pixels), plain(pixels))


def test_a_recurrent_layer_is_built_once():
    built, plain, steps = [], nn.LSTM(2, 3), torch.rand(4, 2)
    net = gpu_mat.torch.attach(lambda: built.append(1) or nn.LSTM(2, 3), plain.state_dict())
    assert built == [1] and torch.equal(net(steps)[0], plain(steps)[0])


@pytest.mark.parametrize(
    "build, weights", [(nn.ReLU(), {}), (Net, []), (list, {}), (Net, {"first": 1.0})]
)
def test_malformed_arguments_raise(build, weights):
    with pytest.raises(TypeError, match="expected"):
        gpu_mat.torch.attach(build, weights)


def test_importing_gpu_mat_does_not_import_pytorch():
    code = "import sys; from gpu_mat import *; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
