// Carrying labels through a routine op, by whole tensors. It follows `_as_a_whole` in
// tracer/_lineage/attribution.py, and leaves to Python any op where that could name a wrong line.
#pragma once

#include "evidence.h"
#include "routines.h"

namespace nandbg {

// What a routine op does to one of its outputs.
struct Outcome {
  Label label;                      // without this op's hop and birth
  std::shared_ptr<Evidence> birth;  // if it gave one
  std::shared_ptr<Patch> patch;     // if it wrote only a part of the storage
  bool is_born = false;
  uint8_t flags = 0;
};
using Outcomes = c10::SmallVector<Outcome, 2>;

inline uint64_t kinds_in(const Stats& stats) { return bool(stats.nan) | bool(stats.inf) << 1; }

inline void scan_before(const Call& call, Argument& read) {
  const at::Tensor& tensor = read.dense();
  if (!read.label || read.before || !tensor.is_cpu() || call.only_picks_from(read)) return;
  const Stats stats = read.before.emplace(stats_now(tensor));
  const Lock lock(state->mutex);
  StorageState& storage = state->storages.of(tensor);
  if (covers_storage(tensor)) storage.stats = stats;
  if (stats.non_finite() <= storage.most_non_finite) return;
  storage.most_non_finite = stats.non_finite();
  read.is_mixed |= !tensor.storage().resizable();  // NumPy may have written the new ones
}

// All that is known of an op before it runs.
inline uint64_t start_of(const Call& call, const Reads& reads, c10::ArrayRef<Argument> written) {
  uint64_t key = mixed(call.site.id, uint64_t(call.non_finite_numbers()) << 32);
  for (const Argument* read : reads) {
    const uint64_t kinds = read->before ? kinds_in(*read->before) : 4;
    key = mixed(key + 1, read->label ? read->label->sites() + (kinds << 1 | read->is_mixed) : 0);
  }
  for (const Argument& output : written) {
    if (output.label) key = mixed(key + 2, output.label->sites());
  }
  return key;
}

// How many non-finite elements of one kind an elementwise op can have passed on.
struct Passed {
  double most = 0, all = 0;  // of one operand, and of them together

  void add(double count) { most = std::max(most, count), all += count; }
  uint64_t excess(double count) const { return (count > most) + (count > all); }
};

// False if that takes Python.
inline bool foresee(
    const Call& call, const Reads& reads, const Argument& output, const Measured& result,
    Sighting& sighting, Outcome& outcome) {
  const Stats& stats = result.record.stats;
  Passed nan, inf;
  for (const Argument* read : reads) {
    if (!read->label) continue;
    const Stats given = read->before.value_or(stats);
    const double repeats = output.dense().numel() / std::max<double>(read->dense().numel(), 1);
    nan.add(given.nan * repeats), inf.add(given.inf * repeats);
  }
  const bool counts = call.op->cut == Cut::elements && !call.has_sparse && !state->is_ruined;
  const uint64_t more_nan = counts ? nan.excess(stats.nan) : 2 * (stats.nan && !nan.all);
  const uint64_t more_inf = counts ? inf.excess(stats.inf) : 2 * (stats.inf && !inf.all);
  const uint64_t found = kinds_in(stats) | result.has_plus_inf << 2 | more_nan << 3 | more_inf << 5;
  sighting.key = mixed(sighting.key + 3, found);
  sighting.is_born |= outcome.is_born = more_nan == 2 || more_inf == 2;

  // Where a NaN arrives, an Inf that arrives with it has changed nothing.
  const bool infs_reach = stats.inf || !(stats.nan && nan.all);
  uint64_t read_kinds = 0;
  for (const Argument* read : reads) {
    if (!read->label) continue;
    const Stats given = read->before.value_or(stats);
    read_kinds |= kinds_in(given);
    if (!((given.nan && stats.nan) || (given.inf && infs_reach))) continue;
    if (!state->is_ruined && (read->is_mixed || !outcome.label.can_join(*read->label)))
      return false;
    outcome.label.add(*read->label);
  }
  // The flags are of a birth as the views define it, by whole tensors.
  if (outcome.is_born && stats.nan && !(read_kinds & 1)) outcome.flags |= kBornNan;
  if (outcome.is_born && stats.inf && !read_kinds) outcome.flags |= kBornInf;
  return true;
}

// Whether the birth and what the output inherits are in the same elements, or are all masks.
inline bool can_join_birth(const Outcome& outcome, const Stats& stats, const Lesson& lesson) {
  const auto is_of_inf = [](const Trail& trail) { return !trail.birth->is_nan; };
  const auto& trails = outcome.label.trails;
  return trails.empty() || (lesson.is_mask && outcome.label.is_mask()) ||
         (!stats.inf && std::all_of(trails.begin(), trails.end(), is_of_inf));
}

inline void note_look(const Reads& reads, c10::ArrayRef<Argument> written, Sighting& sighting) {
  const auto is_test = [](const Argument& one) { return one.dense().scalar_type() == at::kBool; };
  if (!std::all_of(written.begin(), written.end(), is_test)) return;
  for (const Argument* read : reads) {
    if (!read->before || !read->before->is_non_finite()) continue;
    sighting.looked_at = read->label;
    sighting.key = mixed(sighting.key + 4, uint64_t(read->dense().numel() == 1));
  }
}

// Whether one more patch leaves every element of the storage with its own line.
inline bool has_room_for_patch(const at::Tensor& tensor, const Label& label) {
  const Lock lock(state->mutex);
  const Marks& marks = state->storages.of(tensor).marks;
  const bool is_full = marks.patches && marks.patches->latest.size() >= kMaxLabels;
  return !is_full || (!marks.is_mixed && marks.label->can_join(label));
}

// Takes what has to be kept while the operands are still there. False if that takes Python.
[[gnu::noinline]] inline bool prepare(
    const Call& call, const Argument& output, const Stats& stats, const Lesson& lesson,
    Outcome& outcome) {
  const at::Tensor& tensor = output.dense();
  const bool is_exact = !state->is_ruined;
  if (outcome.is_born) {
    const bool is_plain = output.item < 0 && call.op->source < 0 && !call.has_sparse;
    if (is_exact && !(is_plain && can_join_birth(outcome, stats, lesson))) return false;
    outcome.birth = evidence_of(call.scanned_for(output), stats);
    outcome.birth->lesson = lesson, outcome.birth->output = &output - call.written.data();
    if (is_plain) keep_arguments(*outcome.birth, call, tensor);
  }
  if (is_exact && !call.writes_all_of(output)) {
    if (!has_room_for_patch(tensor, outcome.label)) return false;
    outcome.patch = patch_of(tensor);
    if (call.op->source >= 0) keep_indices(*outcome.patch, call);
  }
  return true;
}

// The outcome for each output, if the op is routine. Either way it leaves the op's sightings.
[[gnu::noinline]] inline std::optional<Outcomes> routine_outcomes(
    Call& call, c10::ArrayRef<Measured> results, std::vector<Sighting>& sightings) {
  const c10::impl::ExcludeDispatchKeyGuard below(kAboveTheKernel);
  for (Argument& read : call.read) scan_before(call, read);
  Outcomes outcomes(results.size());
  bool is_routine = true;
  size_t end = 0;
  do {  // once for each item of a foreach op, whose outputs are in their items' order
    const size_t first = end;
    const int item = first < results.size() ? call.written[first].item : -1;
    while (end < results.size() && call.written[end].item == item) ++end;
    const Reads reads = call.reads_of(item);
    const auto written = c10::ArrayRef(call.written).slice(first, end - first);
    Sighting sighting;
    sighting.key = start_of(call, reads, written);
    for (const Argument* read : reads) sighting.is_mask &= !read->label || read->label->is_mask();
    for (size_t i = first; i < end; ++i) {
      if (!results[i].record.stats.is_non_finite()) {
        ++sighting.key;
      } else if (!foresee(call, reads, call.written[i], results[i], sighting, outcomes[i])) {
        return std::nullopt;
      }
    }
    note_look(reads, written, sighting);
    const auto lesson = recall(sighting, call.site.id);
    sightings.push_back(std::move(sighting));
    is_routine &= lesson.has_value();
    for (size_t i = first; is_routine && i < end; ++i) {
      const Stats& stats = results[i].record.stats;
      is_routine =
          !stats.is_non_finite() || prepare(call, call.written[i], stats, *lesson, outcomes[i]);
    }
  } while (end < results.size());
  return is_routine ? std::optional(std::move(outcomes)) : std::nullopt;
}

// The outcome for a non-finite tensor that torch did not compute, if such inputs are routine.
inline std::optional<Outcome> routine_input(
    const at::Tensor& tensor, const Measured& found, std::vector<Sighting>& sightings) {
  const Stats& stats = found.record.stats;
  const bool is_flat = !(stats.min < stats.max);
  Sighting sighting;
  sighting.key =
      mixed(found.record.site, (kinds_in(stats) << 2 | found.has_plus_inf << 1 | is_flat) << 40);
  sighting.is_input = sighting.is_born = true;
  const auto lesson = recall(sighting, found.record.site);
  if (!lesson) return sightings.push_back(sighting), std::nullopt;
  const c10::impl::ExcludeDispatchKeyGuard below(kAboveTheKernel);
  Outcome outcome;
  outcome.flags = (stats.nan ? kBornNan : 0) | (stats.inf ? kBornInf : 0);
  outcome.birth = evidence_of(tensor, stats);
  outcome.birth->lesson = *lesson;
  if (!covers_storage(tensor)) outcome.patch = patch_of(tensor);
  return outcome;
}

inline Trail trail_of_birth(std::shared_ptr<Evidence> evidence, uint64_t record, uint32_t site) {
  const Lesson& lesson = evidence->lesson;
  const Birth birth{int64_t(record), record,           site,    lesson.is_deliberate,
                    lesson.is_mask,  evidence->is_nan, evidence};
  return {std::make_shared<const Birth>(birth), nullptr};
}

inline void add_patch(Marks& marks, SharedLabel label, std::shared_ptr<Patch> patch) {
  const auto keep = state->is_ruined ? Label::Keep::oldest : Label::Keep::newest;
  if (!marks.is_set) marks = {.is_set = true, .is_replaced = true};
  if (!marks.patches) {
    marks.patches = std::make_unique<Patches>();
    if (marks.is_replaced && marks.label) marks.patches->rest = *marks.label;
  }
  Label all = marks.label ? *marks.label : Label{};
  marks.is_mixed |= !all.can_join(*label);
  all.add(*label, keep);
  marks.label = std::make_shared<const Label>(std::move(all));
  auto& [rest, latest] = *marks.patches;
  if (!patch) return rest.add(*label);
  patch->label = std::move(label);
  latest.push_back(std::move(patch));
  if (latest.size() > kMaxLabels) rest.add(*latest.front()->label), latest.pop_front();
}

// Call with the mutex held.
[[gnu::noinline]] inline void apply(
    Outcome outcome, const at::Tensor& tensor, bool is_whole, uint64_t record, uint32_t site) {
  Marks& marks = state->storages.of(tensor).marks;
  for (Trail& trail : outcome.label.trails) trail.pass(record, site, state->step);
  if (outcome.birth) outcome.label.add(trail_of_birth(std::move(outcome.birth), record, site));
  if (outcome.label.trails.empty()) {
    if (is_whole) marks = {};
    return;
  }
  auto label = std::make_shared<const Label>(std::move(outcome.label));
  if (!is_whole) return add_patch(marks, std::move(label), std::move(outcome.patch));
  marks = {.is_set = true, .is_replaced = true, .label = std::move(label)};
}

}  // namespace nandbg
