"""`optimizer.state` is the user's to read and change, in one process."""

import copy
import gc
import weakref

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.utils._python_dispatch import TorchDispatchMode

import muonshard
from support import METHODS, bare, gradient_a, near, noise, same, step, update_u, zeros
from test_optimizer import loss_at, network, optimizer_for, through_a_file, train

pytestmark = [
    pytest.mark.usefixtures("device"),
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
]
PLACEMENTS = ("holders", "owners")


def test_the_momentum_is_pytorchs_and_the_step_changes_it_in_place():
    ours, theirs = zeros(4, 6), zeros(4, 6)
    optimizer, reference = muonshard.Muon([ours]), torch.optim.Muon([theirs])
    for index in range(3):
        step(optimizer, noise(index, 4, 6))
        step(reference, noise(index, 4, 6))
        if index == 0:
            momentum = optimizer.state[ours]["momentum_buffer"]
    near(momentum, reference.state[theirs]["momentum_buffer"], 1e-6)
    assert optimizer.state[ours]["step"] == 3
    assert optimizer.stats()["state_bytes"] == 0


@pytest.mark.parametrize("options", [{"gradients": "partial"}, {"state_cap_bytes": 2**20}])
def test_auto_leaves_the_momentum_with_owners_that_need_it(options):
    optimizer = bare([zeros(2, 2)], **options)
    step(optimizer, gradient_a())
    assert optimizer.stats()["state_bytes"] >= 16


@pytest.mark.parametrize("method", METHODS)
def test_both_placements_give_the_same_bits(method, device):
    runs = []
    for momentum_on in PLACEMENTS:
        model = network().bfloat16()
        optimizer = optimizer_for(model, method=method, momentum_on=momentum_on, max_grad_norm=0.1)
        runs.append((train(model, optimizer, range(3)), optimizer.state_dict()["state"]))
    if device == "cpu":
        same(*runs)
    else:
        torch.testing.assert_close(*runs, atol=0.01, rtol=0)


RESETS = {
    "delete the entry": lambda optimizer, p: optimizer.state.pop(p),
    "clear the entry": lambda optimizer, p: optimizer.state[p].clear(),
    "clear the state": lambda optimizer, p: optimizer.state.clear(),
    "replace the state": lambda optimizer, p: setattr(optimizer, "state", {}),
    "delete the key": lambda optimizer, p: optimizer.state[p].pop("momentum_buffer"),
    "assign None": lambda optimizer, p: optimizer.state[p].update(momentum_buffer=None),
    "assign zeros": lambda optimizer, p: optimizer.state[p].update(momentum_buffer=p.detach() * 0),
    "zero": lambda optimizer, p: optimizer.state[p]["momentum_buffer"].zero_(),
}


@pytest.mark.parametrize("momentum_on", PLACEMENTS)
@pytest.mark.parametrize("reset", RESETS)
def test_after_a_reset_the_step_is_a_fresh_optimizers(reset, momentum_on):
    weight, other = zeros(2, 2), zeros(2, 2)
    optimizer = bare([weight, other], momentum=0.95, momentum_on=momentum_on)
    step(optimizer, 100 * gradient_a(), 100 * gradient_a())
    if (reset, momentum_on) == ("zero", "owners"):
        with pytest.raises(AttributeError):
            RESETS[reset](optimizer, weight)
        return
    RESETS[reset](optimizer, weight)
    weight.data.zero_()
    step(optimizer, -gradient_a(), -gradient_a())
    near(weight, update_u())
    near(other, update_u() * (0 if "the state" in reset else -2), 0.02)


@pytest.mark.parametrize(
    "options",
    [{"method": "streaming_power", "ns_coefficients": None}, {"delay": True, "delay_after": 0}],
)
def test_deleting_an_entry_also_resets_what_the_owner_keeps(options):
    weight, fresh = zeros(6, 9), zeros(6, 9)
    optimizer = bare([weight], momentum=0.9, **options)
    step(optimizer, noise(0, 6, 9))
    del optimizer.state[weight]
    weight.data.zero_()
    for each in (optimizer, bare([fresh], momentum=0.9, **options)):
        for index in (1, 2):
            step(each, noise(index, 6, 9))
    same(weight, fresh)


@pytest.mark.parametrize("momentum_on", PLACEMENTS)
@pytest.mark.parametrize("stepped", [False, True])
def test_an_assigned_momentum_acts_or_is_refused_by_name(momentum_on, stepped):
    weight = zeros(2, 2)
    optimizer = bare([("w", weight)], momentum=0.5, momentum_on=momentum_on)
    if stepped:
        step(optimizer, 0 * gradient_a())
    for bad, message in (
        (torch.ones(3, 3), r"of w is \[3, 3\]"),
        (1.0, "must be a tensor"),
        (torch.eye(2).log(), "of w is not finite"),
        (torch.eye(2) / torch.eye(2), "of w is not finite"),
    ):
        optimizer.state[weight]["momentum_buffer"] = bad
        with pytest.raises(ValueError, match=message):
            step(optimizer, gradient_a())
    assert not weight.any()
    optimizer.state[weight]["momentum_buffer"] = (-100 * gradient_a()).bfloat16().T
    same(optimizer.state_dict()["state"][0]["momentum_buffer"], -100 * gradient_a())
    step(optimizer, gradient_a())
    near(weight, update_u())


def swap(optimizer, a, b):
    optimizer.state[a], optimizer.state[b] = optimizer.state[b], optimizer.state[a]


def put_back_after_a_reset(optimizer, a, b):
    entry = optimizer.state.pop(a)
    optimizer.state_dict()
    optimizer.state[a] = entry


STRANGERS = {
    "swapped": swap,
    "shared": lambda optimizer, a, b: optimizer.state.update({a: optimizer.state[b]}),
    "copied": lambda optimizer, a, b: optimizer.state.update(
        {a: copy.deepcopy(optimizer.state[a])}
    ),
    "outdated": put_back_after_a_reset,
}


@pytest.mark.parametrize("replans", [False, True])
@pytest.mark.parametrize("assign", STRANGERS)
def test_a_placeholder_that_is_not_the_parameters_own_is_refused_and_undone(assign, replans):
    weights = [zeros(2, 2), zeros(2, 2)]
    optimizer = bare(zip("ab", weights, strict=True), momentum=0.5, momentum_on="owners")
    step(optimizer, 2 * gradient_a(), 4 * gradient_a())
    STRANGERS[assign](optimizer, *weights)
    if replans:
        optimizer.add_param_group({"params": [("c", zeros(2, 2))]})
    with pytest.raises(ValueError, match="state of a was given a placeholder"):
        optimizer.step()
    near(weights[0], -update_u())
    state = optimizer.state_dict()["state"]
    same(state[0]["momentum_buffer"], gradient_a() * (assign != "outdated"))
    same(state[1]["momentum_buffer"], 2 * gradient_a())


@pytest.mark.parametrize("momentum_on", PLACEMENTS)
def test_a_new_optimizer_refuses_anothers_placeholder(momentum_on):
    weight = zeros(2, 2)
    old, new = bare([weight], momentum_on="owners"), bare([weight], momentum_on=momentum_on)
    step(old, gradient_a())
    new.state = old.state
    with pytest.raises(ValueError, match="given a placeholder"):
        new.step()
    near(old.state_dict()["state"][0]["momentum_buffer"], gradient_a())


def test_a_load_replaces_a_strange_placeholder_and_a_group_may_leave_and_return():
    a, b = zeros(2, 2), zeros(2, 2)
    optimizer = bare([{"params": [("a", a)]}, {"params": [("b", b)]}], momentum_on="owners")
    step(optimizer, gradient_a(), gradient_a())
    saved = optimizer.state_dict()
    STRANGERS["copied"](optimizer, a, b)
    optimizer.load_state_dict(saved)
    same(optimizer.state_dict()["state"], saved["state"])
    group = optimizer.param_groups.pop()
    optimizer.step()
    optimizer.param_groups.append(group)
    optimizer.step()
    near(b, -2 * update_u(), 0.02)


def test_a_momentum_that_is_freed_or_shared_is_refused():
    weights = [zeros(2, 2), zeros(2, 2)]
    optimizer = bare(zip("ab", weights, strict=True))
    step(optimizer, gradient_a(), gradient_a())
    first, second = (optimizer.state[weight] for weight in weights)
    second["momentum_buffer"] = first["momentum_buffer"]
    for _ in range(2):
        with pytest.raises(ValueError, match="momentum share storage"):
            optimizer.step()
    first["momentum_buffer"].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"momentum_buffer of a .* freed"):
        optimizer.step()
    near(weights[0], -update_u())


@pytest.mark.parametrize("brought_back", [False, True])
def test_an_offloader_frees_all_state_and_the_run_is_the_same(device, brought_back):
    def move(to, dtype):
        for entry in optimizer.state.values():
            for key, value in entry.items():
                entry[key] = value.to(to, dtype if value.dim() else value.dtype, copy=True)

    model, reference = network(), network()
    optimizer = optimizer_for(model)
    for index in range(3):
        weights = train(model, optimizer, [index])
        tensors = [weakref.ref(v) for entry in optimizer.state.values() for v in entry.values()]
        move("cpu", torch.float64)
        assert not any(tensor() is not None for tensor in tensors)
        assert optimizer.stats()["state_bytes"] == 0
        if brought_back:
            move(device, torch.float32)
    same(weights, train(reference, optimizer_for(reference), range(3)))


@pytest.mark.parametrize("momentum_on", PLACEMENTS)
@pytest.mark.parametrize("road", ["state_dict", "consolidated", "native", "copy"])
def test_a_wrappers_keys_stay_and_are_saved(road, momentum_on, tmp_path):
    def own(model, optimizer):
        entries = [optimizer.state[param] for param in model.parameters()]
        return [(e["z"], e["count"]) for e in entries], optimizer.state["rounds"]

    model, resumed = network(), network(1)
    optimizer = optimizer_for(model, momentum_on=momentum_on)
    for count, param in enumerate(model.parameters()):
        optimizer.state[param].update(z=param.detach().bfloat16(), count=count)
    optimizer.state["rounds"] = 7
    expected = copy.deepcopy(own(model, optimizer))
    train(model, optimizer, [0])
    optimizer.param_groups[0]["method"] = "gram_ns"  # which plans again
    train(model, optimizer, [1])
    same(own(model, optimizer), expected)
    other = optimizer_for(resumed)
    if road == "native":
        optimizer.save_checkpoint(tmp_path)
        other.load_checkpoint(tmp_path)
    elif road == "copy":
        resumed, other = copy.deepcopy((model, optimizer))
    else:
        if road == "consolidated":
            optimizer.consolidate_state_dict()
        other.load_state_dict(through_a_file(optimizer.state_dict()))
    train(resumed, other, [2])
    same(own(resumed, other), expected)


@pytest.mark.parametrize("momentum_on", PLACEMENTS)
@pytest.mark.parametrize("where", ["cpu", "meta"])
def test_wrapping_and_reading_plans_nothing_and_keeps_nothing(where, momentum_on):
    model = network().to(where)
    optimizer = optimizer_for(model, momentum_on=momentum_on, method="streaming_power")
    assert not optimizer.state and optimizer.state[model[0].weight] == {}
    saved = optimizer.state_dict()
    assert saved["state"] == {}
    saved["param_groups"][0]["lr"] = 0.5
    optimizer.load_state_dict(saved)
    assert optimizer.param_groups[0]["lr"] == 0.5
    with pytest.raises(muonshard.Error, match="before the first step"):
        optimizer.stats()
    old = [weakref.ref(param) for param in model.parameters()]
    for group in optimizer.param_groups:
        group["params"] = [zeros(*param.shape) for param in group["params"]]
    del model
    gc.collect()
    assert not any(param() is not None for param in old)


@pytest.mark.parametrize("momentum_on", PLACEMENTS)
@pytest.mark.parametrize("entry", ["left", "moved", "looked at"])
@pytest.mark.parametrize("saving", [False, True])
def test_a_tensor_that_replaces_a_parameter_takes_over_its_state(momentum_on, entry, saving):
    optimizer = bare([zeros(2, 2)], momentum=0.95, momentum_on=momentum_on)
    step(optimizer, 100 * gradient_a())
    old = optimizer.param_groups[0]["params"][0]
    weight = optimizer.param_groups[0]["params"][0] = zeros(2, 2)
    if entry == "moved":
        optimizer.state[weight] = optimizer.state.pop(old)
    elif entry == "looked at":
        assert optimizer.state[weight] == {}
    if saving:
        near(optimizer.state_dict()["state"][0]["momentum_buffer"] / 5, gradient_a())
    step(optimizer, -gradient_a())
    near(weight, -update_u())
    assert len(optimizer.state) == 1


def test_asking_a_distributed_checkpoint_for_the_first_state_leaves_the_run_as_it_is():
    model, reference = network().bfloat16(), network().bfloat16()
    optimizer = optimizer_for(model, delay=True, delay_after=0)
    assert len(get_state_dict(model, optimizer)[1]["state"]) == len(list(model.parameters()))
    expected = train(reference, optimizer_for(reference, delay=True, delay_after=0), range(3))
    same(train(model, optimizer, range(3)), expected)


@pytest.mark.parametrize("momentum_on", PLACEMENTS)
def test_a_distributed_checkpoint_refuses_to_load_into_an_empty_state(momentum_on, tmp_path):
    model = network()
    optimizer, fresh = (optimizer_for(m, momentum_on=momentum_on) for m in (model, network(1)))
    dcp.save({"optimizer": optimizer}, checkpoint_id=tmp_path / "empty")
    dcp.load({"optimizer": fresh}, checkpoint_id=tmp_path / "empty")
    train(model, optimizer, [0])
    dcp.save({"optimizer": optimizer}, checkpoint_id=tmp_path / "stepped")
    for target in (fresh, fresh.state_dict()):
        with pytest.raises(dcp.CheckpointException, match="into the result of get_state_dict"):
            dcp.load({"optimizer": target}, checkpoint_id=tmp_path / "stepped")
    assert not fresh.state


def test_a_placeholder_refuses_to_be_used_as_a_tensor():
    weight = zeros(2, 2)
    optimizer = bare([weight], momentum_on="owners")
    step(optimizer, gradient_a())
    placeholder = optimizer.state[weight]["momentum_buffer"]
    with pytest.raises(AttributeError, match="Assign a tensor to its key"):
        placeholder.zero_()
    with pytest.raises(AttributeError, match="Assign a tensor to its key"):
        placeholder.data = torch.ones(2, 2)


@pytest.mark.parametrize("road", ["native", "state_dict"])
def test_a_load_in_inference_mode_resumes(road, tmp_path):
    model, resumed = network(), network(1)
    optimizer, other = optimizer_for(model), optimizer_for(resumed)
    train(model, optimizer, [0])
    optimizer.save_checkpoint(tmp_path, model)
    with torch.inference_mode():
        if road == "native":
            other.load_checkpoint(tmp_path, resumed)
        else:
            resumed.load_state_dict(model.state_dict())
            other.load_state_dict(optimizer.state_dict())
    same(train(resumed, other, [1]), train(model, optimizer, [1]))


def test_a_load_runs_the_hooks_that_compute_from_the_weights(tmp_path):
    model, resumed, seen = network(), network(1), []
    resumed[0].register_load_state_dict_post_hook(lambda m, _: seen.append(m.weight.clone()))
    optimizer_for(model).save_checkpoint(tmp_path, model)
    optimizer_for(resumed).load_checkpoint(tmp_path, resumed)
    assert len(seen) == 1
    same(seen[0], model[0].weight)


def test_singular_values_that_a_load_lacks_are_not_made_up(tmp_path):
    model, resumed = network(), network(1)
    optimizer, other = (optimizer_for(m, method="streaming_power") for m in (model, resumed))
    train(model, optimizer, [0])
    dcp.save(get_state_dict(model, optimizer)[1], checkpoint_id=tmp_path / "state")
    state = get_state_dict(resumed, other)[1]
    dcp.load(state, checkpoint_id=tmp_path / "state")
    set_state_dict(resumed, other, model_state_dict=model.state_dict(), optim_state_dict=state)
    with pytest.raises(muonshard.Error, match="the next step computes them"):
        other.singular_values(resumed[0].weight)
    train(model, optimizer, [1])
    train(resumed, other, [1])
    same(other.singular_values(resumed[0].weight), optimizer.singular_values(model[0].weight))


def test_an_optimizer_with_only_adamw_groups_saves_its_seed():
    def run(seed):
        weight = nn.Parameter(torch.ones(64, dtype=torch.bfloat16))
        return weight, muonshard.Muon([{"params": [weight], "algorithm": "adamw"}], seed=seed)

    (weight, optimizer), (resumed, other) = run(2**64 - 3), run(0)
    step(optimizer, noise(0, 64))
    resumed.data.copy_(weight)
    other.load_state_dict(through_a_file(optimizer.state_dict()))
    for each in (optimizer, other):
        step(each, noise(1, 64))
    same(resumed, weight)


class OutOfMemory(TorchDispatchMode):
    """Fails the operation that makes the nth new tensor."""

    def __init__(self, nth):
        super().__init__()
        self.left = nth

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if any(r.alias_info is None and "Tensor" in str(r.type) for r in operation._schema.returns):
            self.left -= 1
            if self.left == 0:
                raise torch.OutOfMemoryError
        return operation(*args, **kwargs or {})


def test_running_out_of_memory_at_any_point_leaves_the_step_untaken(monkeypatch):
    def run(limited):
        model = network()
        model[0].bfloat16()
        groups = [
            {"params": [model[3].weight], "cautious_wd": True},
            {"params": [*model[0].parameters(), model[3].bias], "algorithm": "adamw"},
        ]
        optimizer, failures = muonshard.Muon(groups, lr=0.1, max_grad_norm=1), 0
        for index in range(2):
            for param in model.parameters():
                param.grad = noise(index, *param.shape).to(param.dtype)
            while True:
                try:
                    with OutOfMemory(failures + 1 if limited and index else -1):
                        optimizer.step()
                    break
                except torch.OutOfMemoryError:
                    failures += 1
        assert bool(failures) == limited
        return model.state_dict(), optimizer.state_dict()["state"]

    expected = run(False)
    monkeypatch.setattr("muonshard._adamw._BATCH_ELEMENTS", {"cpu": 48, "cuda": 48})
    same(run(True), expected)


@pytest.mark.parametrize("maximize", [False, True])
def test_a_parameter_that_has_only_main_grad_is_stepped(maximize):
    weight, bias = zeros(2, 2, dtype=torch.bfloat16), zeros(2, dtype=torch.bfloat16)
    groups = [{"params": [weight]}, {"params": [bias], "algorithm": "adamw"}]
    optimizer = bare([group | {"maximize": maximize} for group in groups])
    sign = -1 if maximize else 1
    weight.main_grad, bias.main_grad = sign * gradient_a(), sign * torch.ones(2)
    for _ in range(2):
        optimizer.step()
    near(weight, -2 * update_u(), 0.03)
    near(bias, torch.full((2,), -2.0), 0.02)
    assert weight.grad is None


def test_vectors_among_the_matrices_point_to_param_groups():
    with pytest.raises(ValueError, match=r"Pass muonshard\.param_groups\(model\)"):
        muonshard.Muon(network().parameters())


def test_a_closure_may_clip_as_for_an_optimizer_that_does_not_unscale():
    """Lightning clips in the closure, and refuses to if it finds this attribute true."""
    model, seen = network(), []
    optimizer = optimizer_for(model)

    def closure():
        loss_at(model, 0).backward()
        seen.append(optimizer._step_supports_amp_scaling)

    optimizer.step(closure)
    assert (seen, optimizer._step_supports_amp_scaling) == ([False], True)
