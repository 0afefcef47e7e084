#include "cluster.h"

#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static muon_model model;

static void finish(void) { muon_model_destroy(&model); }

TestSuite(model, .fini = finish);

static muon_status parse(const char *text) {
  muon_model_destroy(&model);
  return muon_model_parse(text, (int64_t)strlen(text), 0, &model);
}

/* Reads a config with the members of `changes` replaced, and without the key `removed`. */
static muon_status edited(const char *name, const char *changes, const char *removed) {
  char path[128];
  snprintf(path, sizeof path, MUON_TEST_DATA "/models/%s.json", name);
  json_t *config = json_load_file(path, 0, NULL);
  cr_assert_eq(json_object_update_new(config, json_loads(changes, 0, NULL)), 0, "%s", changes);
  if (removed) cr_assert_eq(json_object_del(config, removed), 0);
  char *text = json_dumps(config, 0);
  const muon_status status = parse(text);
  free(text);
  json_decref(config);
  return status;
}

static void expect_refusal(muon_status status, const char *cause) {
  cr_expect(status != MUON_OK && strstr(muon_last_error(), cause), "wanted '%s', got '%s'", cause,
            status == MUON_OK ? "success" : muon_last_error());
}

Test(model, counts_the_matrices_of_each_family) {
  const struct {
    const char *name;
    int matrices;
  } cases[] = {
      {"kimi-k2", 69608},
      {"deepseek-v3", 61 * 5 + 3 * 3 + 58 * 257 * 3},
      {"moonlight-16b", 27 * 4 + 3 + 26 * 65 * 3},
      {"glm-4.6", 92 * 4 + 3 * 3 + 89 * 161 * 3},
      {"gpt-oss-20b", 24 * (4 + 32 * 3)},
      {"mixtral-8x7b", 32 * (4 + 8 * 3)},
      {"olmoe-1b-7b", 16 * (4 + 64 * 3)},
      {"qwen3-30b-a3b", 48 * (4 + 128 * 3)},
      {"qwen3-next-80b", 12 * 5 + 36 * 7 + 48 * 513 * 3},
  };
  for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
    OK(edited(cases[i].name, "{}", NULL));
    cr_expect_eq(model.matrices, cases[i].matrices, "%s: %ld", cases[i].name, model.matrices);
  }
}

Test(model, follows_the_keys_that_change_a_layer) {
  OK(edited("qwen3-30b-a3b", "{\"decoder_sparse_step\": 2, \"mlp_only_layers\": [0, 1]}", NULL));
  cr_expect_eq(model.matrices, 48 * 4 + 25 * 3 + 23 * 128 * 3);
  OK(edited("qwen3-30b-a3b", "{\"num_local_experts\": 2.0}", "num_experts"));
  cr_expect_eq(model.matrices, 48L * (4 + 2 * 3));
  OK(edited("kimi-k2", "{\"n_shared_experts\": 0, \"num_nextn_predict_layers\": 1}", NULL));
  cr_expect_eq(model.matrices, 69608 - 60 * 3);
  OK(edited(
      "qwen3-next-80b",
      "{\"num_hidden_layers\": 2, \"layer_types\": [\"full_attention\", \"linear_attention\"]}",
      NULL));
  cr_expect_eq(model.matrices, 5 + 7 + 2 * 513 * 3);
  OK(edited("mixtral-8x7b", "{\"head_dim\": null, \"rope_scaling\": {\"hidden_size\": 1}}", NULL));
  cr_expect_eq(model.elements, 32LL * 4096 * (2 * 4096 + 2 * 1024 + 24 * 14336));
}

Test(model, names_what_is_wrong_with_a_config) {
  const char *const cases[][2] = {
      {"{\"model_type\": \"llama\"}", "unknown architecture \"llama\""},
      {"{\"hidden_size\": \"7168\"}", "\"hidden_size\" is not a number"},
      {"{\"hidden_size\": 7168.5}", "\"hidden_size\" is 7168.5"},
      {"{\"hidden_size\": -1}", "\"hidden_size\" is -1"},
      {"{\"hidden_size\": 1e300}", "\"hidden_size\" is 1e+300"},
      {"{\"num_hidden_layers\": 1000000000}", "\"num_hidden_layers\""},
      {"{\"n_routed_experts\": 60000, \"hidden_size\": 64}", "limit of 4194304 matrices"},
      {"{\"num_local_experts\": 8}", "another key says 384"},
      {"{\"num_attention_heads\": 1048576, \"qk_nope_head_dim\": 1048576}", "q_b_proj"},
  };
  for (size_t i = 0; i < sizeof cases / sizeof *cases; i++)
    expect_refusal(edited("kimi-k2", cases[i][0], NULL), cases[i][1]);
  expect_refusal(edited("kimi-k2", "{}", "q_lora_rank"), "\"q_lora_rank\" is missing");
  expect_refusal(edited("kimi-k2", "{}", "n_routed_experts"), "\"n_routed_experts\" is missing");
  expect_refusal(edited("qwen3-next-80b", "{\"layer_types\": []}", NULL), "\"layer_types\"");
  expect_refusal(parse("{\n\"a\": 1,\n}"), "line 3");
  expect_refusal(parse("{\"a\": 1, \"a\": 2}"), "duplicate");
}

Test(model, reads_shapes_as_people_type_them) {
  const char *const lists[] = {
      "4x6x8\n10x12\n",
      "# experts\r\n 4 X 6 × 8 # gate\r\n\r\n10*12",
      "4x\t6x\t8\r10x12  \r",
      "[4, 6, 8],\n(10, 12)\n",

  };
  for (size_t i = 0; i < sizeof lists / sizeof *lists; i++) {
    OK(parse(lists[i]));
    cr_expect(model.matrices == 5 && model.elements == 4 * 6 * 8 + 10 * 12, "%s", lists[i]);
  }
}

Test(model, refuses_lines_that_are_no_shape_or_could_be_two) {
  const char *const lines[] = {"768",   "768x",       "1x2x3x4", "768x7,168", "7,168", "768x7 168",
                               "[4, 6", "(4, 6) x 2", "0x4",     "4x-4",      "4x4.5"};
  for (size_t i = 0; i < sizeof lines / sizeof *lines; i++) {
    char text[64];
    snprintf(text, sizeof text, "2x2\r\n%s\n", lines[i]);
    expect_refusal(parse(text), "line 2");
  }
  expect_refusal(parse("99999999999999999999x4"), "limit");
  expect_refusal(parse(" \n# nothing\n"), "empty");
  expect_refusal(muon_model_read("/dev/zero", 0, &model), "larger than the limit");
}

Test(model, every_mesh_covers_every_weight_once_per_replica) {
  OK(parse("7x5x3\n5x3\n"));
  for (int64_t ep = 1; ep <= 6; ep++) {
    for (int64_t fsdp = 1; fsdp <= 12; fsdp++) {
      muon_mesh mesh = {.ranks = 12, .ep = ep, .fsdp = fsdp};
      const bool fits = 12 % ep == 0 && 12 % fsdp == 0 && (ep % fsdp == 0 || fsdp % ep == 0);
      cr_assert_eq(muon_mesh_complete(&mesh, &model) == MUON_OK, fits);
      for (const muon_weight *w = model.weights; fits && w < model.weights + 2; w++) {
        int64_t held = 0;
        for (int64_t rank = 0; rank < 12; rank++) {
          const muon_box box = muon_mesh_box(&mesh, w, muon_mesh_shard(&mesh, &model, w, rank));
          held += muon_box_elements(w->stack ? 3 : 2, &box);
        }
        cr_expect_eq(held, w->stack ? 105 * (12 / muon_max(ep, fsdp)) : 15 * (12 / fsdp));
      }
    }
  }
}
