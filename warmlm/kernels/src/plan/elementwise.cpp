// Runs chains of elementwise functions over blocks that stay in L1.
#include "../scratch.h"
#include "ops.h"

namespace warmlm {
namespace {

constexpr int kBlock = 512;

struct Instruction {
  ElementwiseFunction function;
  std::vector<int> operands;
};

struct Fused {
  std::vector<Access> accesses;
  std::vector<Instruction> program;
  ElementwiseFunction add;
  int addends;

  void operator()(Inputs in, Rows out, const Batch& batch) const {
    const int segments = accesses[0].offsets.size();
    const int length = out.width / (segments / addends);
    for_each_row(batch, segments * length, [&](int row) {
      thread_local Scratch scratch;
      float* const blocks = scratch.get<float>(program.size() * kBlock);
      for (int segment = 0; segment < segments; ++segment) {
        for (int start = 0; start < length; start += kBlock) {
          float* const target = out[row] + segment / addends * length + start;
          run_block(in, row, segment, start, std::min(kBlock, length - start), blocks, target);
        }
      }
    });
  }

  void run_block(Inputs in, int row, int segment, int start, int size, float* blocks,
                 float* target) const {
    const int inputs = accesses.size();
    auto operand_at = [&](int index) -> Operand {
      if (index >= inputs) return {blocks + (index - inputs) * kBlock, false};
      const Access& access = accesses[index];
      const float* data = in[index][row] + access.offsets[segment];
      return {access.repeats ? data : data + start, access.repeats};
    };
    const bool adds = segment % addends != 0;
    float* result = nullptr;
    for (size_t i = 0; i < program.size(); ++i) {
      Operand operands[kMaxOperands];
      std::ranges::transform(program[i].operands, operands, operand_at);
      result = i + 1 == program.size() && !adds ? target : blocks + i * kBlock;
      program[i].function(operands, result, size);
    }
    if (adds) {
      const Operand both[] = {{target, false}, {result, false}};
      add(both, target, size);
    }
  }
};

}  // namespace

RowOp fused_op(const Tier& tier, std::vector<Access> accesses, const std::vector<Call>& calls,
               int addends) {
  std::vector<Instruction> program;
  for (const Call& call : calls) {
    program.push_back({elementwise_function(tier, call.function), call.operands});
  }
  return Fused{std::move(accesses), std::move(program), elementwise_function(tier, "Add"), addends};
}

}  // namespace warmlm
