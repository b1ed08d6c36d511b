#include "attention.h"

#include <algorithm>

#include "pool.h"
#include "scratch.h"

namespace warmlm {
namespace {

// The exact kernel keeps a score for every key, and the bf16 kernel only for a block of them.
constexpr int kQueriesATask = 24;
constexpr int kBf16QueriesATask = 192;

void attend_exactly(const Tier& tier, AttentionJob job, Scratch& scratch) {
  const int keys = std::ranges::max(std::span(job.queries, job.count), {}, &Query::end).end;
  // An odd number of cache lines, so that the rows don't fall into the same cache sets.
  job.score_stride = (divide_up(keys + kScorePadding, 16) | 1) * 16;
  job.scores = scratch.get<float>(job.count * job.score_stride);
  tier.attend(job);
}

void attend_in_bf16(const Tier& tier, AttentionJob job, Scratch& scratch) {
  // This bounds the `Workspace` of tier/attention_bf16.h, with its padding.
  const size_t width = job.kv.keys.size + job.kv.key_ends.size + job.kv.values.size + 128;
  job.scores = scratch.get<float>((job.count + kBf16KeyBlock) * (width + kBf16KeyBlock));
  tier.attend_in_bf16(job);
}

void attend_plainly(const Tier& tier, const AttentionJob& job) {
  thread_local Scratch scratch;
  (job.scoring.in_bf16 ? attend_in_bf16 : attend_exactly)(tier, job, scratch);
}

// A quantised cache is rotated. So the queries are rotated alike, and the outputs back.
void attend_rotated(const Tier& tier, AttentionJob job) {
  const int key_size = job.kv.keys.size;
  const int query_size = key_size + job.kv.key_ends.size;
  const size_t decoded_size = size_t(kBf16KeyBlock) * std::max(query_size, job.kv.values.size);
  thread_local Scratch scratch;
  job.decoded = scratch.get<float>(decoded_size + size_t(job.count) * query_size);
  float* rotated = job.decoded + decoded_size;
  for (Query& query : std::span(job.queries, job.count)) {
    tier.rotate_groups(query.query, rotated, key_size);
    tier.rotate_groups(query.query + key_size, rotated + key_size, job.kv.key_ends.size);
    query.query = rotated;
    rotated += query_size;
  }
  attend_plainly(tier, job);
  for (const Query& query : std::span(job.queries, job.count)) {
    tier.rotate_groups(query.output, query.output, job.kv.values.size);
  }
}

}  // namespace

void attention(const Tier& tier, std::span<Head> heads, Scoring scoring) {
  size_t queries = 0, work = 0;
  for (const Head& head : heads) {
    queries += head.queries.size();
    for (const Query& query : head.queries) work += size_t(query.end - query.first) * 32;
  }
  // Large tasks read the keys fewer times, but every thread needs one.
  const int most = scoring.in_bf16 ? kBf16QueriesATask : kQueriesATask;
  const int size = std::clamp<int>(divide_up(queries, thread_count()), 1, most);
  std::vector<AttentionJob> jobs;
  for (Head& head : heads) {
    for (int first = 0, count = head.queries.size(); first < count; first += size) {
      jobs.push_back(
          {head.kv, &head.queries[first], std::min(size, count - first), scoring, {}, 0, {}});
    }
  }
  parallel_for(jobs.size(), work, [&](int index) {
    const AttentionJob& job = jobs[index];
    job.kv.keys.bits ? attend_rotated(tier, job) : attend_plainly(tier, job);
  });
}

}  // namespace warmlm
