// The autograd graph: its nodes, and the op that made each.
#pragma once

#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include "stack.h"
#include "state.h"

namespace nandbg {

using AutogradNode = torch::autograd::Node;

inline Maker& maker_slot(uint64_t thread, uint64_t sequence) {
  return makers[(sequence + thread * 40503) % makers.size()];
}

// A node takes its thread's next number, so those from `first` on are this op's.
inline void note_maker(uint64_t first, uint64_t end, uint32_t site, uint64_t record) {
  const uint64_t thread = at::RecordFunction::currentThreadId();
  const Lock lock(state->mutex);
  for (uint64_t number = first; number < end; ++number) {
    maker_slot(thread, number) = {number, record, uint32_t(thread), site};
  }
}

// The node's site, and the record of its forward op.
[[gnu::noinline]] inline Node describe(const AutogradNode& node) {
  Maker maker;
  {
    const Lock lock(state->mutex);
    const Maker& slot = maker_slot(node.thread_id(), node.sequence_nr());
    if (slot.sequence == node.sequence_nr() && slot.thread == node.thread_id()) maker = slot;
  }
  // A name has to be built, and only that of a Function in Python is not given by its type.
  const bool is_in_python = std::strstr(typeid(node).name(), "PyNode");
  const uint64_t kind =
      is_in_python ? std::hash<std::string>()(node.name()) : mixed(1, &typeid(node));
  const uint64_t key = mixed(kind, maker.site);
  const auto [site, is_custom] = interned(state->node_sites, key, [&] {
    return state->python.attr("node_site")(node.name(), maker.site)
        .cast<std::pair<uint32_t, bool>>();
  });
  return {site, is_custom ? 0 : maker.record};
}

inline Node running_node() {
  const auto node = torch::autograd::get_current_node();
  if (!node) return {};
  {
    const Lock lock(state->mutex);
    for (auto pass = state->passes.rbegin(); pass != state->passes.rend(); ++pass) {
      const Graph& graph = pass->second;
      if (const auto found = graph.find(node.get()); found != graph.end()) return found->second;
    }
  }
  return {describe(*node).site, 0};
}

// 0 if Python has not been asked yet.
inline uint32_t known_parameter(const at::Tensor& leaf) {
  if (!leaf.has_storage()) return 0;
  const Lock lock(state->mutex);
  const StorageState& known = state->storages.of(leaf);
  return known.leaf == leaf.unsafeGetTensorImpl() ? known.parameter : 0;
}

template <class AskPython>
uint32_t parameter_of(const at::Tensor& leaf, AskPython ask) {
  if (!leaf.has_storage()) return py::cast<uint32_t>(ask());
  if (const uint32_t known = known_parameter(leaf)) return known;
  const uint32_t parameter = py::cast<uint32_t>(ask());
  const Lock lock(state->mutex);
  StorageState& known = state->storages.of(leaf);
  known.leaf = leaf.unsafeGetTensorImpl();
  return known.parameter = parameter;
}

// Writes every node after the nodes it links to, so that links are plain ids. `on_leaf` returns
// a leaf's parameter id.
template <class OnLeaf>
Graph record_graph(const std::vector<AutogradNode*>& roots, OnLeaf on_leaf) {
  Graph graph;
  graph.reserve(128);
  std::vector<std::pair<AutogradNode*, bool>> pending;
  for (AutogradNode* root : roots) pending.emplace_back(root, false);
  c10::SmallVector<uint64_t, 8> links;
  while (!pending.empty()) {
    const auto [node, are_links_written] = pending.back();
    pending.pop_back();
    if (graph.count(node)) continue;
    if (!are_links_written) {
      pending.emplace_back(node, true);
      for (const auto& edge : node->next_edges()) {
        if (edge.function) pending.emplace_back(edge.function.get(), false);
      }
      continue;
    }
    links.clear();
    for (const auto& edge : node->next_edges()) {
      links.push_back(edge.function ? graph[edge.function.get()].record : 0);
    }
    const Node described = describe(*node);
    Record record;
    record.kind = Kind::node, record.site = described.site, record.step = state->step;
    record.forward = described.record;
    if (node->num_outputs() == 0) {
      using Leaf = torch::autograd::AccumulateGrad;
      if (typeid(*node) == typeid(Leaf))
        record.parameter = on_leaf(static_cast<Leaf*>(node)->variable);
    }
    const Lock lock(state->mutex);
    graph[node] = {described.site, state->ring.append(record, links)};
  }
  return graph;
}

}  // namespace nandbg
