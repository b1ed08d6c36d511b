// Our operations as nodes of MLX's lazy graph.
#pragma once

#include <optional>
#include <string>

#include "mlx/mlx.h"
#include "mlx/primitives.h"
#include "row_ops.h"

namespace warmlm {

namespace mx = mlx::core;

// How a node fits into a plan.
enum class Role {
  one_row,   // it must see a single row for each token
  any_rows,  // it also takes several rows, such as heads, laid end to end
};

// Each input's last axis is a row. An input with a single row is given to every row of the output.
class RowKernel : public mx::UnaryPrimitive {
 public:
  RowKernel(RowOp op, Role role, std::string name);
  void eval_cpu(const std::vector<mx::array>& inputs, mx::array& output) override;
  void eval_gpu(const std::vector<mx::array>&, mx::array&) override;
  const char* name() const override { return name_.c_str(); }

  const RowOp op;
  const Role role;

 private:
  std::string name_;
};

// Adds a node to the graph. A plan looks `name` up in its table of operations.
mx::array apply(RowOp op, Role role, std::vector<mx::array> inputs, mx::Shape shape,
                std::string name = "RowKernel");

// Takes [batch, head, token, size] and gives [batch, token, head, size]. A mask has four axes.
mx::array attend(const Tier& tier, const mx::array& queries, const mx::array& keys,
                 const mx::array& values, float scale, bool causal,
                 const std::optional<mx::array>& mask, const std::optional<mx::array>& sinks,
                 bool in_bf16, bool in_int16);

// Returns rows of a file's bytes, which are read only if the array is evaluated.
mx::array file_bytes(std::string path, size_t offset, int rows, int row_bytes);

Float float_type(const mx::array& array);

}  // namespace warmlm
