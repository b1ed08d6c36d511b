// Gives layers that share an input, such as a gate and an up projection, to one matrix product.
#include "../weights/ops.h"
#include "ops.h"

namespace warmlm {
namespace {

struct ProductsOp {
  std::vector<ProductPart> parts;

  void operator()(Inputs in, Rows out, const Batch& batch) const {
    const bool routed = parts[0].layer.target<ExpertsOp>() != nullptr;
    thread_local std::vector<Product> products;
    products.clear();
    for (const ProductPart& part : parts) {
      const auto& weights =
          routed ? part.layer.target<ExpertsOp>()->weights : part.layer.target<LinearOp>()->weights;
      const Rows output = {out.data + part.offset, out.stride, part.width};
      products.push_back({weights.get(), output, part.bias < 0 ? nullptr : in[part.bias].data});
    }
    if (routed) {
      routed_matmul(products, in[1], in[0], batch.rows);
    } else {
      matmul(products, in[0], batch.rows);
    }
  }
};

}  // namespace

int product_inputs(const RowOp& op) {
  if (op.target<LinearOp>()) return 1;
  return op.target<ExpertsOp>() ? 2 : 0;
}

RowOp products_op(std::vector<ProductPart> parts) { return ProductsOp{std::move(parts)}; }

std::vector<Product> dense_products_of(const RowOp& op) {
  if (const auto* linear = op.target<LinearOp>()) return {{linear->weights.get()}};
  std::vector<Product> products;
  if (const auto* together = op.target<ProductsOp>()) {
    for (const ProductPart& part : together->parts) {
      if (const auto* linear = part.layer.target<LinearOp>())
        products.push_back({linear->weights.get()});
    }
  }
  return products;
}

}  // namespace warmlm
