#include "attention.h"

#include <algorithm>

#include "pool.h"
#include "scratch.h"

namespace warmlm {

constexpr int kQueriesATask = 24;

void attention(const Tier& tier, std::span<Head> heads, Scoring scoring) {
  size_t queries = 0, work = 0;
  for (const Head& head : heads) {
    queries += head.queries.size();
    for (const Query& query : head.queries) work += size_t(query.end - query.first) * 32;
  }
  // Large tasks read the keys fewer times, but every thread needs one.
  const int size = std::clamp<int>(divide_up(queries, thread_count()), 1, kQueriesATask);
  std::vector<AttentionJob> jobs;
  for (Head& head : heads) {
    for (int first = 0, count = head.queries.size(); first < count; first += size) {
      jobs.push_back(
          {head.kv, &head.queries[first], std::min(size, count - first), scoring, {}, 0});
    }
  }
  parallel_for(jobs.size(), work, [&](int index) {
    thread_local Scratch scratch;
    AttentionJob job = jobs[index];
    const int keys = std::ranges::max(std::span(job.queries, job.count), {}, &Query::end).end;
    // An odd number of cache lines, so that the rows don't fall into the same cache sets.
    job.score_stride = (divide_up(keys + kScorePadding, 16) | 1) * 16;
    job.scores = scratch.get<float>(job.count * job.score_stride);
    tier.attend(job);
  });
}

}  // namespace warmlm
