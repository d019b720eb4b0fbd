#include "tuned.h"

#include <deque>
#include <stdexcept>

#include "model.h"

namespace flexspec::tuned {
namespace {

struct Engine {
  Settings settings;
  Team team{settings};
  std::deque<Model> models;
};

// Never destroyed: at exit, CUDA may have shut down first.
Engine* running = nullptr;

Engine& engine() {
  if (!running) throw std::logic_error("the engine is not running");
  return *running;
}

template <class FamilyShape>
int add(std::vector<FamilyShape> const& shards) {
  auto& [settings, team, models] = engine();
  models.emplace_back(team, settings, std::vector<Architecture>(shards.begin(), shards.end()));
  return models.size() - 1;
}

// Memory is taken here, so that a load that was interrupted or found a card full can be repeated.
Model& allocated(int number) {
  Model& model = engine().models.at(number);
  model.allocate();
  return model;
}

}  // namespace

void start(Settings const& settings) {
  if (running) throw std::logic_error("the engine starts only once in a process");
  running = new Engine{settings};
}

int add_llama(std::vector<LlamaShape> const& shards) { return add(shards); }
int add_opt(std::vector<OptShape> const& shards) { return add(shards); }

void set_weight(int model, int card, std::string const& layer, bool is_bias, void const* data,
                size_t bytes) {
  allocated(model).set_weight(card, layer + (is_bias ? ".bias" : ".weight"), data, bytes);
}

void prepare(int model) { allocated(model); }

std::string forward(int model, std::vector<Extension> const& extensions, Scores scores) {
  return allocated(model).forward(extensions, scores);
}

}  // namespace flexspec::tuned
