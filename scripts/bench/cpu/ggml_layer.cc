// A MoE layer in ggml, as llama.cpp builds it, for runners.py to load.
#include <ggml-cpu.h>
#include <ggml.h>
#include <omp.h>

#include <cstring>
#include <vector>

namespace {

ggml_type type_named(const char* name) {
  if (std::strcmp(name, "Q8_0") == 0) return GGML_TYPE_Q8_0;
  return std::strcmp(name, "Q4_K") == 0 ? GGML_TYPE_Q4_K : GGML_TYPE_BF16;
}

// All layers write to the same memory, as those of a model do.
void* shared_memory(size_t bytes) {
  static std::vector<char> memory;
  if (memory.size() < bytes + 64) memory.resize(bytes + 64);
  return memory.data() + -reinterpret_cast<uintptr_t>(memory.data()) % 64;
}

}  // namespace

extern "C" {

size_t row_bytes(const char* type, int inputs) { return ggml_row_size(type_named(type), inputs); }

void quantize(const char* type, const float* rows, void* to, int count, int inputs) {
  ggml_cpu_init();
  ggml_quantize_chunk(type_named(type), rows, to, 0, count, inputs, nullptr);
}

// Each of the three matrices is [E,N,K], and x and the output are float32.
void run(const char* type, int tokens, int hidden, int width, int experts, int top_k, void* gate,
         void* up, void* down, void* x, void* ids, void* weights, void* output) {
  const size_t rows = size_t(tokens) * top_k,
               work = rows * (hidden + width + 2 * experts) * 4 + (1 << 20);
  const size_t bytes = rows * (3 * width + 2 * hidden) * sizeof(float) + (1 << 20);
  char* memory = static_cast<char*>(shared_memory(bytes + work));
  ggml_context* c = ggml_init({bytes, memory, true});
  const auto tensor = [&](ggml_type element, int columns, int rows, int count, void* data) {
    ggml_tensor* result = ggml_new_tensor_3d(c, element, columns, rows, count);
    result->data = data;
    return result;
  };
  ggml_tensor *w_gate = tensor(type_named(type), hidden, width, experts, gate),
              *w_up = tensor(type_named(type), hidden, width, experts, up),
              *w_down = tensor(type_named(type), width, hidden, experts, down),
              *input = tensor(GGML_TYPE_F32, hidden, 1, tokens, x),
              *chosen = tensor(GGML_TYPE_I32, top_k, tokens, 1, ids),
              *factors = tensor(GGML_TYPE_F32, 1, top_k, tokens, weights);
  ggml_set_no_alloc(c, false);

  ggml_tensor* activations = ggml_swiglu_split(c, ggml_mul_mat_id(c, w_gate, input, chosen),
                                               ggml_mul_mat_id(c, w_up, input, chosen));
  ggml_tensor* terms =
      ggml_mul_inplace(c, ggml_mul_mat_id(c, w_down, activations, chosen), factors);
  const auto term = [&](int choice) {
    return ggml_view_2d(c, terms, hidden, tokens, terms->nb[2], choice * terms->nb[1]);
  };
  ggml_tensor* sum = top_k > 1 ? ggml_add(c, term(0), term(1)) : ggml_cont(c, term(0));
  sum->data = output;
  for (int choice = 2; choice < top_k; ++choice) sum = ggml_add_inplace(c, sum, term(choice));

  ggml_cgraph* graph = ggml_new_graph_custom(c, 16 + 2 * top_k, false);
  ggml_build_forward_expand(graph, sum);
  ggml_cplan plan = ggml_graph_plan(graph, omp_get_max_threads(), nullptr);
  GGML_ASSERT(plan.work_size <= work);
  plan.work_data = reinterpret_cast<uint8_t*>(memory + bytes);
  ggml_graph_compute(graph, &plan);
  ggml_free(c);
}

}  // extern "C"
