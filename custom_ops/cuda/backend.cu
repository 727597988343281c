#include <utility>

#include "cuda/ffn/choice.cuh"
#include "cuda/tasks.cuh"

namespace moe::cuda {

template <class Task>
void run(const Task& task, Workspace& workspace, Queue queue) {
  choices_of_last_op().clear();
  enqueue(Gpu(queue, workspace), task);
}

template void run(const BlockTask&, Workspace&, Queue);
template void run(const RouterTask&, Workspace&, Queue);
template void run(const RouteTask&, Workspace&, Queue);
template void run(const DispatchTask&, Workspace&, Queue);
template void run(const ReduceTask&, Workspace&, Queue);
template void run(const AlignTask&, Workspace&, Queue);
template void run(const ExpertsTask&, Workspace&, Queue);
template void run(const FfnTask&, Workspace&, Queue);

std::string last_choice() {
  std::ostringstream text;
  const char* separator = "";
  for (const auto& [kernel, decoder, reason, rows_per_expert] : choices_of_last_op()) {
    text << std::exchange(separator, "\n") << kernel << " on " << decoder << " weights: " << reason
         << " (about " << rows_per_expert << " rows an expert)";
  }
  return text.str();
}

}  // namespace moe::cuda
