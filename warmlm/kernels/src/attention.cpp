#include "attention.h"

#include <algorithm>

#include "pool.h"
#include "scratch.h"
#include "weights/jobs.h"

namespace warmlm {
namespace {

// The exact kernel keeps a score for every key, and the bf16 kernel only for a block of them.
constexpr int kQueriesATask = 24;
constexpr int kBf16QueriesATask = 192;
constexpr int kInt16QueriesATask = 1024;  // each task rounds all of the keys and values

int last_key(const AttentionJob& job) {
  return std::ranges::max(std::span(job.queries, job.count), {}, &Query::end).end;
}

void attend_exactly(const Tier& tier, AttentionJob job, Scratch& scratch) {
  // An odd number of cache lines, so that the rows don't fall into the same cache sets.
  job.score_stride = (divide_up(last_key(job) + kScorePadding, 16) | 1) * 16;
  job.scores = scratch.get<float>(job.count * job.score_stride);
  tier.attend(job);
}

void attend_in_bf16(const Tier& tier, AttentionJob job, Scratch& scratch) {
  // This bounds the `Workspace` of tier/attention_bf16.h, with its padding.
  const size_t width = job.kv.keys.size + job.kv.key_ends.size + job.kv.values.size + 128;
  job.scores = scratch.get<float>((job.count + kBf16KeyBlock) * (width + kBf16KeyBlock));
  tier.attend_in_bf16(job);
}

void attend_in_int16(const Tier& tier, AttentionJob job, Scratch& scratch) {
  // This bounds the memory of tier/word_attention.h, with its padding.
  const size_t width = job.kv.keys.size + job.kv.values.size + 128;
  const size_t keys = last_key(job) + 128;
  job.scores = scratch.get<float>(keys * width / 2 + 2 * (keys + width) * tier.matmul->panel_rows);
  tier.matmul->attend_in_int16(job);
}

void attend_plainly(const Tier& tier, const AttentionJob& job) {
  thread_local Scratch scratch;
  if (job.scoring.in_bf16) return attend_in_bf16(tier, job, scratch);
  if (job.scoring.in_int16) return attend_in_int16(tier, job, scratch);
  attend_exactly(tier, job, scratch);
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

// Copies the vectors that a branch sees from `fork` to `end`, and returns where position 0 would
// be.
const void* gather(const HeadVectors& vectors, const int* branch, int root, int fork, int end,
                   uint8_t*& out) {
  const uintptr_t start = uintptr_t(out) - fork * vectors.stride;
  for (int key = fork; key < end && vectors.size; ++key, out += vectors.stride) {
    const int slot = key < root ? key : branch[key - root];
    std::copy_n((const uint8_t*)vectors.data + slot * vectors.stride, vectors.stride, out);
  }
  return (const void*)start;
}

// A kernel reads keys in the order of their positions. So each branch of a tree gets a copy of its
// last ones, and with it the bits that it would get as a chain. The rest are read once for all.
void add_branches(AttentionJob& job, int root) {
  thread_local std::vector<Branch> branches;
  thread_local Scratch scratch;
  const KeysAndValues& kv = job.kv;
  job.fork = job.scoring.in_bf16 ? root / kBf16KeyBlock * kBf16KeyBlock : root;
  branches.clear();
  for (int index = 0; index < job.count; ++index) {
    if (!index || job.queries[index].branch != job.queries[index - 1].branch) {
      branches.push_back({index, index, nullptr, nullptr, nullptr});
    }
    ++branches.back().end_query;
  }
  const size_t key_bytes = kv.keys.stride + kv.values.stride + kv.key_ends.stride;
  uint8_t* out = scratch.get<uint8_t>(branches.size() * (last_key(job) - job.fork) * key_bytes);
  for (Branch& branch : branches) {
    const Query& deepest = job.queries[branch.end_query - 1];
    branch.keys = gather(kv.keys, deepest.branch, root, job.fork, deepest.end, out);
    branch.values = gather(kv.values, deepest.branch, root, job.fork, deepest.end, out);
    branch.key_ends = gather(kv.key_ends, deepest.branch, root, job.fork, deepest.end, out);
  }
  job.branches = branches.data();
  job.branch_count = branches.size();
}

int most_queries_a_task(Scoring scoring) {
  if (scoring.in_bf16) return kBf16QueriesATask;
  if (scoring.in_int16) return kInt16QueriesATask;
  return kQueriesATask;
}

}  // namespace

void attention(const Tier& tier, std::span<Head> heads, Scoring scoring) {
  size_t queries = 0, work = 0;
  for (const Head& head : heads) {
    queries += head.queries.size();
    for (const Query& query : head.queries) work += size_t(query.end - query.first) * 32;
  }
  // Large tasks read the keys fewer times, but every thread needs one.
  const int size = std::min<int>(divide_up(queries, thread_count()), most_queries_a_task(scoring));
  std::vector<AttentionJob> jobs;
  std::vector<int> roots;
  for (Head& head : heads) {
    for (int first = 0, count = head.queries.size(); first < count; first += size) {
      jobs.push_back(
          {head.kv, &head.queries[first], std::min(size, count - first), scoring, {}, 0, {}});
      roots.push_back(head.root);
    }
  }
  parallel_for(jobs.size(), work, [&](int index) {
    AttentionJob job = jobs[index];
    if (job.queries[0].branch) add_branches(job, roots[index]);
    job.kv.keys.bits ? attend_rotated(tier, job) : attend_plainly(tier, job);
  });
}

}  // namespace warmlm
