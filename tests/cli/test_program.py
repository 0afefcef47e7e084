import json
from pathlib import Path

import pytest

KIMI = "tests/data/models/kimi-k2.json"
DEEPSEEK = "tests/data/models/deepseek-v3.json"
MPIRUN = "launch/local-mpirun"
SHAPES = "--shape 4x32x48 --shape 40x24 --layers 2"
BENCH = f"muonshard bench {SHAPES} --steps 2 --warmup 1 --json"


def test_kimi_k2_is_balanced_and_every_matrix_is_owned_once(shell):
    plan = shell.json(f"muonshard plan {KIMI} --ranks 1024 --json")
    alone = shell.json(f"muonshard plan {KIMI} --ranks 1 --json")
    assert plan["matrices"] == sum(rank["matrices"] for rank in plan["ranks"]) == 69608
    assert sum(rank["m2n"] for rank in plan["ranks"]) == alone["ranks"][0]["m2n"]
    assert sum(rank["state_bytes"] for rank in plan["ranks"]) == 4 * plan["elements"]
    assert plan["imbalance"] <= 1.02 < plan["policies"]["m2n"]["imbalance"]
    assert "traffic is left out" in shell.output(f"muonshard plan {KIMI} --ranks 8")


@pytest.mark.parametrize(
    ("model", "layout"),
    [(KIMI, "--ranks 1024 --pp 16 --ep 16"), (DEEPSEEK, "--ranks 512 --pp 8 --ep 64")],
)
def test_the_simulated_step_is_within_five_percent_of_one_without_waits(shell, model, layout):
    plan = shell.json(f"muonshard plan {model} {layout} --json")
    assert plan["predicted_seconds"] < 1.05 * plan["seconds_without_waits"]
    assert plan["transfer_seconds"] > 0.25 * plan["predicted_seconds"]
    slowest = max(plan["ranks"], key=lambda rank: rank["predicted_seconds"])
    assert slowest["predicted_seconds"] == plan["predicted_seconds"]
    assert slowest["wait_seconds"] < 0.05 * plan["predicted_seconds"]


def test_a_service_on_the_hosts_is_judged_by_its_cores_its_link_and_the_pass(shell):
    def plan(options):
        model = "--shape 64x2048x7168 --ranks 16 --ep 16"
        return shell.json(f"muonshard plan {model} --json --host-cores {options}")

    report = plan("64")
    usual, elements = report["hosts"], report["elements"]
    assert [rank["matrices"] for rank in report["ranks"]] == [0] * 16 + [32, 32]
    assert report["bytes_between_nodes"] == 0 and usual["keeps_up"] is None
    assert usual["saved_bytes"] == 4 * elements // 16
    assert usual["state_bytes"] == (4 + 2 + 2) * elements // 2  # momentum, update, look-ahead
    least = usual["least_pass_seconds"]
    short, long = (plan(f"64 --pass-ms {1e3 * least * share}")["hosts"] for share in (0.5, 2))
    assert long["keeps_up"] and not short["keeps_up"]
    assert long["saved_seconds"] == pytest.approx(usual["saved_seconds"])
    assert least / 3.01 < long["saved_seconds"] - short["saved_seconds"] < least / 1.99
    for slower in ("8", "64 --service-speed 0.5"):
        assert plan(slower)["hosts"]["least_pass_seconds"] > 1.3 * least
    assert [plan(cores)["hosts"]["limit"] for cores in ("1", "1024")] == ["step", "backward_pass"]
    assert plan("64 --host-link 100MB/s")["hosts"]["exposed_seconds"] > 2 * usual["exposed_seconds"]


def test_a_faster_host_service_adds_less_to_the_pass(shell):
    plan = f"muonshard plan {KIMI} --layers 4 --ranks 128 --ep 64 --host-cores 80 --json"
    reports = [shell.json(f"{plan} --service-speed {speed}") for speed in (1, 1.25, 2, 4)]
    exposed = [report["hosts"]["exposed_seconds"] for report in reports]
    assert exposed == sorted(exposed, reverse=True)


def test_a_host_service_beside_ddp_is_said_to_need_partial_gradients(shell):
    plan = "muonshard plan --shape 512x512 --ranks 8 --host-cores 8 --fsdp"
    layouts = ("1", "1 --gradients partial", "8")
    assert ["DDP rules out" in shell.output(f"{plan} {x}") for x in layouts] == [True, False, False]


def test_a_folder_stands_for_its_config(shell):
    Path("saved").mkdir()
    assert "saved/config.json: No such file" in shell.error("muonshard plan saved --ranks 8")
    Path("saved/config.json").write_text(Path(KIMI).read_text())
    assert shell.json("muonshard plan saved/ --ranks 8 --json")["matrices"] == 69608


def test_service_ranks_pay_only_when_they_can(shell):
    plan = "muonshard plan --shape 64x2048x7168 --ranks 8 --service-ranks 1 --json"
    assert not shell.json(f"{plan} --ep 8 --ranks-per-node 1")["service"]["pays"]
    assert shell.json(f"{plan} --speed 0.01 --service-speed 1")["service"]["pays"]
    capped = shell.json(f"{plan} --state-cap 100MB --service-state-cap 4GiB")["service"]
    assert capped["pays"] and capped["modes"]["embedded"] is None


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("frobnicate", "unknown command 'frobnicate'"),
        (f"plan {KIMI}", "--ranks is required"),
        (f"plan {KIMI} --ranks 1e3", "--ranks is '1e3'"),
        (f"plan {KIMI} --ranks 999999999", "131072"),
        (f"plan {KIMI} --ranks 10 --ep 4", "expert degree 4"),
        (f"plan {KIMI} --ranks 64 --pp 64", "61 layers"),
        (f"plan {KIMI} --ranks 131072 --layers 600", "pieces"),
        ("plan --shape 8000x32768x4096 --layers 16 --ranks 131072 --fsdp 1", "131072 replicas"),
        (f"plan {KIMI} --ranks 8 --method svd", "gram_rational"),
        (f"plan {KIMI} --ranks 8 --state-cap 80GB", "state caps"),
        (f"plan {KIMI} --ranks 8 --state-cap lots", "--state-cap is 'lots'"),
        (f"plan {KIMI} --ranks 8 >/dev/full", "cannot write"),
        (f"plan {KIMI} --ranks 2 --speeds 1,1,0.5", "3 speeds for 2 trainers"),
        (
            f"plan {KIMI} --ranks 8 --fsdp 1 --gradients partial --momentum-on holders",
            "cannot hold",
        ),
        (f"plan {KIMI} --ranks 8 --pass-ms 900", "need --host-cores"),
        (f"plan {KIMI} --ranks 8 --host-cores 96 --service-ranks 1", "its own service ranks"),
        (f"plan {KIMI} --ranks 8 --host-cores 96 --host-link 25", "such as 25GB"),
        (f"plan {KIMI} --ranks 8 --host-cores 96 --host-link 200Gb/s", "means bits"),
        (f"plan {KIMI} --ranks 8 --workspace 1MiB", "too small for one matrix"),
        ("plan missing.json --ranks 8", "missing.json: No such file"),
        ("plan tests/data/momenta.safetensors --ranks 8", "momenta.safetensors: the file is"),
        (f"bench {KIMI}", "use fewer --layers"),
        ("bench --shape 64x64 --workspace 1KiB", "workspace"),
        ("bench --early", "--early and --mixed need service ranks"),
        ("bench --mixed", "--early and --mixed need service ranks"),
        ("bench --gpu 1", "--gpu needs --device cuda"),
        ("bench --largest-side 64", "--largest-side needs --write-profile"),
        *(
            (f"bench --write-profile p.json --largest-side 16 {option}", "chooses its own")
            for option in ("--shape 8x8", "--fsdp 1", "--dtype bf16", "--steps 3", "--delay")
        ),
        ("serve", "muonshard serve"),
    ],
)
def test_a_mistake_is_named(shell, arguments, cause):
    assert cause in shell.error(f"muonshard {arguments}")


def test_options_of_service_ranks_count_without_other_layout_options(shell):
    plan = "muonshard plan --shape 64x2048x7168 --ranks 8 --json"
    assert shell.json(f"{plan} --service-speed 100")["service"]["modes"]["service"]
    assert shell.json(f"{plan} --service-state-cap 1MB")["service"]["modes"]["service"] is None


def test_a_repeated_list_of_speeds_replaces_the_first(shell):
    plan = shell.json("muonshard plan --shape 64x4096x4096 --ranks 2 --speeds 3 --speeds 1 --json")
    assert [rank["matrices"] for rank in plan["ranks"]] == [32, 32]


def test_a_profile_that_cannot_be_written_is_refused_before_it_is_measured(shell):
    error = shell.error("muonshard bench --write-profile missing/p.json --largest-side 16")
    assert "missing/p.json: No such file" in error and "measuring" not in error


def test_a_profile_of_a_gpu_is_not_used_for_the_cpu(shell):
    Path("gpu.json").write_text('{"device": "cuda"}')
    for action in ("--shape 8x8", "--write-profile gpu.json --largest-side 16"):
        assert 'is for "cuda"' in shell.error(f"muonshard bench --profile gpu.json {action}")
    assert Path("gpu.json").read_text() == '{"device": "cuda"}'


def test_a_profile_of_auto_has_the_methods_for_few_matrices_and_for_many(shell):
    shell.output("muonshard bench --device checking --write-profile p.json --largest-side 128")
    samples = json.loads(Path("p.json").read_text())["samples"]
    methods = {s["method"] for s in samples if s["short_side"] == 128}
    assert methods == {"newton_schulz", "gram_ns", "gram_rational"}


def test_ranks_with_different_numbers_of_threads_write_one_profile(shell):
    bench = "-n 1 muonshard bench --write-profile p.json --largest-side 16"
    shell.output(f"{MPIRUN} {bench} --threads 1 : {bench} --threads 2")
    assert len(json.loads(Path("p.json").read_text())["samples"]) == 1
    shell.output("muonshard plan --shape 8x8 --ranks 2 --profile p.json")


@pytest.mark.parametrize(
    ("options", "keepers", "copies"),
    [
        ("", "holders", 4),
        ("--momentum-on owners", "owners", 1),
        ("--gradients partial", "owners", 1),
        ("--state-cap 1GiB", "owners", 1),
        ("--service-ranks 1", "owners", 1),
    ],
)
def test_under_ddp_each_holder_has_a_copy_of_the_momentum(shell, options, keepers, copies):
    plan = shell.json(f"muonshard plan {SHAPES} --ranks 4 --fsdp 1 {options} --json")
    assert plan["layout"]["momentum_on"] == keepers
    assert sum(rank["state_bytes"] for rank in plan["ranks"]) == copies * 4 * plan["elements"]


def test_auto_on_a_gpu_is_priced_as_the_method_that_the_count_of_matrices_selects(shell):
    for count, method in ((1, "gram_ns"), (512, "gram_rational")):
        plan = f"muonshard plan --shape {count}x768x2048 --ranks 2 --json"
        auto = shell.json(plan)
        assert auto == shell.json(f"{plan} --method {method}") and auto["method"] == method


@pytest.mark.parametrize(("ranks", "levels"), [(1, 0), (2, 1), (33, 1), (34, 2), (1058, 3)])
def test_the_agreement_costs_two_messages_for_each_level_of_its_tree(shell, ranks, levels):
    profile = {"device": "cuda", "latency_seconds": 1, "network_bytes_per_second": 1600}
    Path("slow.json").write_text(json.dumps(profile))
    plan = shell.json(f"muonshard plan --shape 8x8 --ranks {ranks} --profile slow.json --json")
    children = 32 if ranks > 8 else 0  # each takes a second of the network, and none in a node
    assert plan["predicted_seconds"] == pytest.approx(2 * levels * (1 + children), abs=1e-3)


def test_a_cap_on_one_trainer_leaves_the_momentum_to_the_owners(shell):
    run = shell.json(f"{MPIRUN} -n 1 {BENCH} : -n 1 {BENCH} --state-cap 8KiB")
    assert run["layout"]["momentum_on"] == "owners"
    assert 0 < run["ranks"][1]["state_bytes"] <= 8192


def test_serve_without_trainers_says_how_to_start(shell):
    assert "no trainers" in shell.error(f"{MPIRUN} -n 2 muonshard serve")


def test_service_ranks_bring_their_own_resources(shell):
    options = ("--state-cap 8KiB", "--speed 0.001 --threads 3", "--cpu --timeout 100")
    services = "".join(f" : -n 1 muonshard serve {option}" for option in options)
    run = shell.json(f"{MPIRUN} -n 1 muonshard bench --shape 8x32x48 --json{services}")
    assert [rank["matrices"] for rank in run["ranks"]] == [0, 1, 0, 7]
    assert run["ranks"][2]["threads"] == 3


def test_info_lists_the_libraries_that_are_loaded(shell):
    info = shell.json("muonshard info --json")
    assert f"muonshard {info['version']}\n" == shell.output("muonshard --version")
    assert any("libmpi" in path for path in info["libraries"])
    assert info["cpu"]["name"] in shell.output("muonshard info")


@pytest.mark.parametrize(
    ("trainers", "services", "layout"),
    [
        (4, 0, "--pp 2 --ep 2 --policy round_robin"),
        (3, 0, "--fsdp 1 --gradients partial --bf16-wire"),
        (2, 1, "--ep 2 --mixed --dtype bf16"),
        (2, 0, "--dtype bf16 --momentum-on owners"),
        (2, 0, "--dtype bf16"),
        (2, 0, "--method streaming_power"),
        (3, 0, "--fsdp 1 --bf16-wire"),
        (2, 1, "--momentum-on holders --bf16-wire"),
        # The live optimizer takes parameters by name, and so line10 before line2.
        (3, 0, "--policy round_robin " + " ".join(f"--shape 24x{8 * n}" for n in range(1, 10))),
    ],
)
def test_the_offline_plan_is_the_one_that_runs(shell, trainers, services, layout):
    serve = f": -n {services} muonshard serve" if services else ""
    run = shell.json(f"{MPIRUN} -n {trainers} {BENCH} {layout} {serve}")
    plan = shell.json(
        f"muonshard plan {SHAPES} {layout} --ranks {trainers} --service-ranks {services} "
        "--hardware cpu --json"
    )
    assert (run["method"], run["layout"]) == (plan["method"], plan["layout"])
    assert run["predicted_seconds"] == pytest.approx(plan["predicted_seconds"])
    for live, offline in zip(run["ranks"], plan["ranks"], strict=True):
        for key in ("matrices", "flops"):
            assert live[key] == pytest.approx(offline[key]), key
        padding = live["state_bytes"] - offline["state_bytes"]
        assert 0 <= padding <= 64 * live["matrices"] * (plan["method"] == "streaming_power")
        # A Nesterov input travels with 16 bytes on its scale, which the planner leaves out.
        notes = 16 * plan["matrices"] * trainers * (plan["layout"]["momentum_on"] == "holders")
        for key in ("sent_bytes", "received_bytes"):
            assert 0 <= live[key] - offline[key] <= notes, key


def test_the_bf16_wire_moves_half_of_a_ring_all_reduce(shell):
    run = shell.json(f"{MPIRUN} -n 3 {BENCH} --fsdp 1 --gradients partial --bf16-wire")
    ring = 2 * (3 - 1) * 4 * run["elements"]
    assert run["sent_bytes"] == ring / 2


def test_an_overlapped_run_writes_a_timeline_for_every_rank(shell):
    run = shell.json(
        f"{MPIRUN} -n 2 {BENCH} --early --delay --pass-ms 5 --trace timeline : -n 1 muonshard serve"
    )
    assert [rank["matrices"] for rank in run["ranks"]] == [0, 0, 10]
    assert run["period_seconds"] >= 0.005
    for rank in range(3):
        assert json.loads(Path(f"timeline.{rank}.json").read_text())
