/* `muonshard serve`: a rank that trains nothing. It joins the trainers' MPI job, and keeps state
 * and orthogonalizes matrices for them until they finish. */
#include "cli/beside.h"
#include "cli/cli.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef struct request {
  muon_world_options world;
  muon_resources resources;
  bool on_cpu;
  char **trainer;
  int32_t trainer_cores;
  unsigned start_seconds;
} request;

enum { TIMEOUT = 0x200, START_TIMEOUT, CPU, BESIDE, TRAINER_CORES };

static const struct argp_option options[] = {
    {"timeout", TIMEOUT, "SECONDS", 0,
     "Deadline of a call once a trainer has entered it (default: MUONSHARD_TIMEOUT_MS, or 30 "
     "minutes). An idle service waits without limit.",
     0},
    {"start-timeout", START_TIMEOUT, "SECONDS", 0,
     "How long the trainers may take to join (default: 1800; 0: without limit)", 0},
    {"cpu", CPU, NULL, 0, "Compute on the CPU even if the trainers use GPUs", 0},
    {"beside", BESIDE, "TRAINER", 0,
     "Each node's last rank serves on its spare cores, and the others run TRAINER with the rest of "
     "the command line",
     0},
    {"trainer-cores", TRAINER_CORES, "N", 0,
     "With --beside, the cores of each trainer (default: half of its share of the node, at most 4)",
     0},
    {0},
};

static error_t parse(int key, char *text, struct argp_state *state) {
  request *asked = state->input;
  switch (key) {
  case ARGP_KEY_INIT:
    state->child_inputs[0] = &asked->resources;
    return 0;
  case TIMEOUT:
    asked->world.timeout_ms = (int64_t)(1e3 * muon_cli_real(state, "--timeout", text, 1e-3, 1e9));
    return 0;
  case START_TIMEOUT:
    asked->start_seconds = (unsigned)muon_cli_integer(state, "--start-timeout", text, 0, INT32_MAX);
    return 0;
  case CPU:
    asked->on_cpu = true;
    return 0;
  case BESIDE:
    asked->on_cpu = true;
    asked->trainer = state->argv + state->next - 1;
    asked->trainer[0] = text;
    state->next = state->argc;
    return 0;
  case TRAINER_CORES:
    asked->trainer_cores = (int32_t)muon_cli_integer(state, "--trainer-cores", text, 1, 1024);
    return 0;
  case ARGP_KEY_END:
    if (asked->trainer_cores && !asked->trainer)
      argp_error(state, "--trainer-cores needs --beside");
    return 0;
  default:
    return ARGP_ERR_UNKNOWN;
  }
}

static void give_up_starting(int number) {
  const char *text =
      number == SIGALRM
          ? "muonshard serve: the trainers have not joined within --start-timeout. Has one ended "
            "before muonshard.init() or muon_world_create()? Trainers under torchrun cannot join.\n"
          : "muonshard serve: stopped before the trainers had joined\n";
  (void)!write(STDERR_FILENO, text, strlen(text));
  _exit(EXIT_FAILURE);
}

/* MPI's start waits for every rank, has no deadline, and may never hear that one has ended. Once it
 * is over, the trainers' last checkpoint needs this rank, and Slurm's signals go to every task. */
static muon_status join(const request *asked, muon_world **world) {
  signal(SIGUSR1, SIG_IGN);
  signal(SIGTERM, give_up_starting);
  signal(SIGALRM, give_up_starting);
  alarm(asked->start_seconds);
  const muon_status status = muon_world_create(&asked->world, world);
  alarm(0);
  signal(SIGTERM, SIG_IGN);
  return status;
}

/* After an error the world stays: leaving it is collective, and the others may never come. The
 * nonzero exit makes the launcher end the job. */
static muon_status serve(const request *asked) {
  muon_world *world = NULL;
  MUON_TRY(join(asked, &world));
  MUON_TRY(muon_serve(world, &asked->resources, asked->on_cpu));
  return muon_world_destroy(world);
}

int muon_cli_serve(int argc, char **argv) {
  const struct argp_child children[] = {{.argp = &muon_cli_resources}, {0}};
  const struct argp parser = {
      .options = options,
      .parser = parse,
      .doc =
          "Owns the optimizer's state and arithmetic for the trainers of the same job, and exits "
          "when they finish.\vThe trainers describe the model, so no option is needed:\n"
          "  mpirun -n 2 TRAINER : -n 2 muonshard serve\n"
          "  mpirun --bind-to none -n 9 muonshard serve --beside TRAINER [ARG...]",
      .children = children};
  request asked = {.world = {.service = true}, .start_seconds = 1800};
  argp_parse(&parser, argc, argv, ARGP_IN_ORDER, NULL, &asked);
  int32_t cores = 0;
  const muon_status status =
      asked.trainer ? muon_beside(asked.trainer, asked.trainer_cores, &cores) : MUON_OK;
  if (status != MUON_OK) return muon_cli_finish(status);
  if (asked.resources.threads == 0) asked.resources.threads = cores;
  return muon_cli_finish(serve(&asked));
}
