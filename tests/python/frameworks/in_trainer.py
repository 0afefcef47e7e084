"""transformers' Trainer."""

import functools

import pytest
import torch
import torch.distributed as dist

import muonshard
from ranks import scratch
from support import same

from .common import (
    CLIP,
    DELAY,
    RATE,
    STEPS,
    accelerate_on_cpu,
    assert_as_by_hand,
    assert_in_place,
    assert_resumes,
    run_page,
    tiny_model,
    tokens,
    watch,
    weights_of,
)


def trainer_for(name, model, rows=None, muon=None, groups=muonshard.param_groups, **changes):
    from transformers import PrinterCallback, TrainingArguments

    from muonshard.integrations.transformers import MuonTrainer

    options = {
        "max_steps": STEPS,
        "save_steps": STEPS // 2,
        "learning_rate": RATE,
        "weight_decay": 0.1,
        "adam_beta2": 0.95,
        "max_grad_norm": CLIP,
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": 2,
        "train_sampling_strategy": "sequential",
    }
    arguments = TrainingArguments(
        scratch(name), use_cpu=True, disable_tqdm=True, report_to=[], **options | changes
    )
    rows = [{"input_ids": r, "labels": r} for r in (tokens(4 * STEPS) if rows is None else rows)]
    trainer = MuonTrainer(
        model, arguments, train_dataset=rows, eval_dataset=rows, muon=muon, groups=groups
    )
    trainer.remove_callback(PrinterCallback)
    return trainer


def resumed(name, fsdp=None, build=tiny_model, **options):
    def run(seed, resume):
        with accelerate_on_cpu(fsdp):
            model = build(seed)
            unsharded = watch(model) if fsdp else None
            trainer = trainer_for(f"{name} {seed}", model, **options)
            trainer.train(str(scratch(f"{name} 0") / "checkpoint-2") if resume else None)
            assert_in_place(trainer.optimizer.optimizer, unsharded)
            return weights_of(model)

    return assert_resumes(run)


def check_groups_of_ones_own_keep_their_options_and_must_fit_a_save():
    own = functools.partial(muonshard.param_groups, adamw={"lr": 1e-5, "betas": (0.8, 0.9)})
    with accelerate_on_cpu(None):
        trainer = trainer_for("own groups", tiny_model(0), groups=own, max_steps=2)
        trainer.train()
    adamw = [g for g in trainer.optimizer.param_groups if g["algorithm"] == "adamw"]
    assert {(g["initial_lr"], *g["betas"]) for g in adamw} == {(1e-5, 0.8, 0.9)}

    def backwards(model, adamw):
        return list(own(model))[::-1]

    with accelerate_on_cpu(None), pytest.raises(ValueError, match="the same `groups`"):
        other = trainer_for("other groups", tiny_model(0), groups=backwards)
        other.train(str(scratch("own groups") / "checkpoint-2"))


def check_ddp_trains_as_a_plain_loop_and_resumes():
    from transformers import AutoModelForCausalLM

    weights = resumed("trainer ddp")
    assert_as_by_hand(weights)
    same(
        weights_of(AutoModelForCausalLM.from_pretrained(scratch("trainer ddp 0/checkpoint-4"))),
        weights,
    )


def check_fsdp2_trains_as_a_plain_loop_and_resumes():
    assert_as_by_hand(resumed("trainer fsdp", "FULL_STATE_DICT"))


def check_mixed_precision_resumes():
    resumed("trainer fsdp bf16", "SHARDED_STATE_DICT", bf16=True)
    resumed(
        "trainer ddp bf16",
        bf16=True,
        muon={"momentum_on": "owners", "delay": True, "delay_after": 0},
    )


def check_a_finished_run_and_its_last_checkpoint_have_the_delayed_update():
    from transformers import AutoModelForCausalLM

    weights = resumed("trainer delay", muon=DELAY)
    assert_as_by_hand(weights, **DELAY)
    saved = AutoModelForCausalLM.from_pretrained(scratch("trainer delay 0/checkpoint-4"))
    same(weights_of(saved), weights)


def check_the_last_update_needs_no_look_ahead_and_takes_a_step_only_if_it_waits():
    for delay_after, steps in ((0, STEPS + 1), (STEPS, STEPS)):
        muon = DELAY | {"look_ahead": 0, "delay_after": delay_after}
        with accelerate_on_cpu("SHARDED_STATE_DICT"):
            trainer = trainer_for(f"last update {delay_after}", tiny_model(), muon=muon)
            trainer.train()
            assert_as_by_hand(weights_of(trainer.model), **muon)
        assert trainer.optimizer.optimizer.stats()["steps"] == steps
        assert trainer.optimizer.optimizer.grad_norm > 0


def check_a_stopped_run_has_the_delayed_update_and_resumes_exactly():
    from transformers import TrainerCallback

    class Stop(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = control.should_evaluate = state.global_step == 2

    def run(name, *callbacks, resume=None):
        with accelerate_on_cpu("SHARDED_STATE_DICT"):
            trainer = trainer_for(name, tiny_model(), muon=DELAY)
            for callback in callbacks:
                trainer.add_callback(callback)
            trainer.train(resume)
            return weights_of(trainer.model)

    assert_as_by_hand(run("stopped", Stop), steps=2, **DELAY)
    same(run("continued", resume=str(scratch("stopped/checkpoint-2"))), run("unstopped"))


def check_lora_resumes_and_leaves_the_base_as_it_is():
    from peft import LoraConfig, get_peft_model

    def build(seed):
        model = tiny_model()
        torch.manual_seed(seed)
        return get_peft_model(model, LoraConfig(r=4, target_modules=["q_proj", "o_proj"]))

    start = weights_of(build(0))
    for fsdp in (None, "FULL_STATE_DICT"):
        end = resumed(f"trainer lora {fsdp}", fsdp, build)
        assert all(start[name].equal(end[name]) != ("lora_" in name) for name in start)


def check_it_mixes_with_another_trainer_and_exports_the_hubs_names():
    from safetensors.torch import load_file
    from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments

    from muonshard.integrations.transformers import MuonTrainer

    class Both(MuonTrainer, Seq2SeqTrainer):
        pass

    with accelerate_on_cpu():
        path, rows = scratch("both"), [{"input_ids": row, "labels": row} for row in tokens(16)]
        arguments = Seq2SeqTrainingArguments(path, max_steps=1, use_cpu=True, disable_tqdm=True)
        by_head = functools.partial(muonshard.param_groups, heads=True)
        trainer = Both(tiny_model(), arguments, train_dataset=rows, groups=by_head)
        trainer.train()
        trainer.save_model()
        assert len(trainer.optimizer.param_groups) == len(by_head(tiny_model()))
    dist.barrier()
    experts = "model.layers.0.mlp.experts"
    assert f"{experts}.gate_up_proj" in load_file(path / "checkpoint-1/model.safetensors")
    assert f"{experts}.0.gate_proj.weight" in load_file(path / "model.safetensors")


def check_a_second_optimizer_is_refused():
    from transformers import TrainingArguments

    from muonshard.integrations.transformers import MuonTrainer

    with accelerate_on_cpu(), pytest.raises(muonshard.ArgumentError, match="makes the optimizer"):
        arguments = TrainingArguments(scratch("refused"), use_cpu=True, report_to=[])
        MuonTrainer(tiny_model(), arguments, optimizer_cls_and_kwargs=(torch.optim.SGD, {}))


def check_the_page():
    with accelerate_on_cpu():
        trainer = run_page("transformers")["trainer"]
        assert trainer.state.global_step == 4
        assert_in_place(trainer.optimizer.optimizer)
