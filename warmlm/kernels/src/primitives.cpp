#include "primitives.h"

#include <cmath>
#include <cstring>
#include <fstream>

#include "attention.h"
#include "mlx/backend/cpu/encoder.h"

namespace warmlm {
namespace {

constexpr int kQueriesWorthACopy = 384;

// An evaluated array's memory, which MLX keeps alive until the queued task has run.
struct View {
  const uint8_t* data;
  mx::Shape shape;
  mx::Strides strides;
  size_t item;
  bool contiguous;
  std::vector<uint8_t> copy;

  explicit View(const mx::array& array)
      : data(array.data<uint8_t>()),
        shape(array.shape()),
        strides(array.strides()),
        item(array.itemsize()),
        contiguous(array.flags().row_contiguous) {}

  size_t rows() const {
    size_t count = 1;
    for (size_t axis = 0; axis + 1 < shape.size(); ++axis) count *= shape[axis];
    return count;
  }

  void make_contiguous() {
    if (contiguous) return;
    const size_t width = shape.back(), count = rows();
    copy.resize(count * width * item);
    for (size_t row = 0; row < count; ++row) {
      const uint8_t* from = data;
      for (size_t axis = shape.size() - 1, rest = row; axis-- > 0; rest /= shape[axis]) {
        from += int64_t(rest % shape[axis]) * strides[axis] * int64_t(item);
      }
      const size_t run = strides.back() == 1 ? width : 1;
      for (size_t i = 0; i < width; i += run) {
        std::memcpy(&copy[(row * width + i) * item],
                    from + int64_t(i) * strides.back() * int64_t(item), run * item);
      }
    }
    data = copy.data(), contiguous = true;
    for (size_t axis = shape.size(), stride = 1; axis-- > 0; stride *= shape[axis]) {
      strides[axis] = stride;
    }
  }

  // For four axes. Leaves the rows where they are if each is contiguous, as in a slice of a cache.
  void make_rows_contiguous() {
    if ((strides[3] != 1 && shape[3] > 1) || strides[2] < 0) make_contiguous();
  }

  // For four axes. An axis of length one stands for any index.
  template <class T>
  const T* row(int a, int b, int c) const {
    const int64_t at =
        a % shape[0] * strides[0] + b % shape[1] * strides[1] + c % shape[2] * strides[2];
    return (const T*)(data + at * int64_t(item));
  }

  HeadVectors head_vectors(int batch, int head) const {
    return {row<void>(batch, head, 0), strides[2] * item, shape[3]};
  }
};

template <class Task>
void enqueue(const mx::Stream& stream, const std::vector<mx::array>& inputs, mx::array& output,
             Task task) {
  output.set_data(mx::allocator::malloc(output.nbytes()));
  if (output.size() == 0) return;
  mx::cpu::get_command_encoder(stream).dispatch(
      [task, views = std::vector<View>(inputs.begin(), inputs.end()),
       data = output.data<float>()]() mutable { task(views, data); });
}

mx::Stream cpu_stream() { return mx::default_stream(mx::Device::cpu); }

[[noreturn]] void no_gpu() { throw std::logic_error("warmlm's kernels run on the CPU only"); }

class Attention : public mx::UnaryPrimitive {
 public:
  struct Options {
    const Tier* tier;
    Scoring scoring;
    bool causal, allowed, score_bias, sinks;
    Float type;
  };

  explicit Attention(Options options) : UnaryPrimitive(cpu_stream()), options_(options) {}
  void eval_gpu(const std::vector<mx::array>&, mx::array&) override { no_gpu(); }
  const char* name() const override { return "WarmlmAttention"; }

  void eval_cpu(const std::vector<mx::array>& inputs, mx::array& output) override {
    enqueue(stream(), inputs, output,
            [options = options_](std::vector<View>& in, float* out) { run(options, in, out); });
  }

 private:
  static void run(const Options& options, std::vector<View>& in, float* out) {
    for (View& view : in) view.make_rows_contiguous();
    // Many queries read a head's keys and values again and again. If those are spread among the
    // other heads', they fall into few sets of the CPU's cache, and don't stay there.
    for (View* view : {&in[1], &in[2]}) {
      const bool spread = view->strides[2] > view->shape[3];
      if (spread && in[0].shape[2] >= kQueriesWorthACopy) view->make_contiguous();
    }
    const View &q = in[0], &k = in[1], &v = in[2];
    const int query_heads = q.shape[1], tokens = q.shape[2], keys = k.shape[2];
    const int sharing = query_heads / k.shape[1];
    std::vector<Head> heads;
    for (int b = 0; b < q.shape[0]; ++b) {
      for (int h = 0; h < k.shape[1]; ++h) {
        Head& head = heads.emplace_back();
        head.kv = {k.head_vectors(b, h), v.head_vectors(b, h), options.type};
        for (int t = 0; t < tokens; ++t) {
          for (int i = h * sharing; i < (h + 1) * sharing; ++i) {
            head.queries.push_back({q.row<float>(b, i, t),
                                    out + ((size_t(b) * tokens + t) * query_heads + i) * v.shape[3],
                                    0, options.causal ? std::max(0, keys - tokens + t + 1) : keys,
                                    options.allowed ? in[3].row<uint8_t>(b, i, t) : nullptr,
                                    options.score_bias ? in[3].row<float>(b, i, t) : nullptr,
                                    options.sinks ? *in.back().row<float>(0, i, 0) : -INFINITY});
          }
        }
      }
    }
    attention(*options.tier, heads, options.scoring);
  }

  Options options_;
};

class FileBytes : public mx::UnaryPrimitive {
 public:
  FileBytes(std::string path, size_t offset)
      : UnaryPrimitive(cpu_stream()), path_(std::move(path)), offset_(offset) {}
  void eval_gpu(const std::vector<mx::array>&, mx::array&) override { no_gpu(); }
  const char* name() const override { return "FileBytes"; }

  // It reads here, and not in a queued task, so that an error reaches the caller of `eval`.
  void eval_cpu(const std::vector<mx::array>&, mx::array& output) override {
    output.set_data(mx::allocator::malloc(output.nbytes()));
    std::ifstream file(path_, std::ios::binary);
    if (!file.seekg(offset_).read(output.data<char>(), output.nbytes())) {
      throw std::runtime_error("a file of weights is cut short, or can't be read");
    }
  }

 private:
  const std::string path_;
  const size_t offset_;
};

}  // namespace

RowKernel::RowKernel(RowOp op, Role role, std::string name)
    : UnaryPrimitive(cpu_stream()), op(std::move(op)), role(role), name_(std::move(name)) {}

void RowKernel::eval_gpu(const std::vector<mx::array>&, mx::array&) { no_gpu(); }

void RowKernel::eval_cpu(const std::vector<mx::array>& inputs, mx::array& output) {
  const int width = output.shape(-1), rows = output.size() / std::max(width, 1);
  enqueue(stream(), inputs, output, [op = op, width, rows](std::vector<View>& views, float* out) {
    std::vector<Rows> in;
    for (View& view : views) {
      view.make_contiguous();
      const int size = view.shape.back();
      in.push_back({(float*)view.data, size_t(view.rows() == 1 ? 0 : size), size});
    }
    op(in, {out, size_t(width), width}, {rows, nullptr});
  });
}

mx::array apply(RowOp op, Role role, std::vector<mx::array> inputs, mx::Shape shape,
                std::string name) {
  auto kernel = std::make_shared<RowKernel>(std::move(op), role, std::move(name));
  return {std::move(shape), mx::float32, std::move(kernel), std::move(inputs)};
}

mx::array attend(const Tier& tier, const mx::array& queries, const mx::array& keys,
                 const mx::array& values, float scale, bool causal,
                 const std::optional<mx::array>& mask, const std::optional<mx::array>& sinks,
                 bool in_bf16, bool in_int16) {
  const bool allowed = mask && mask->dtype() == mx::bool_;
  std::vector<mx::array> inputs = {queries, keys, values};
  if (mask) inputs.push_back(allowed ? *mask : mx::astype(*mask, mx::float32));
  if (sinks) inputs.push_back(mx::reshape(mx::astype(*sinks, mx::float32), {1, -1, 1, 1}));
  const Attention::Options options = {&tier,
                                      {scale, 0, in_bf16, in_int16},
                                      causal,
                                      allowed,
                                      mask && !allowed,
                                      bool(sinks),
                                      float_type(keys)};
  return {{queries.shape(0), queries.shape(2), queries.shape(1), values.shape(3)},
          mx::float32,
          std::make_shared<Attention>(options),
          std::move(inputs)};
}

mx::array file_bytes(std::string path, size_t offset, int rows, int row_bytes) {
  return {{rows, row_bytes}, mx::uint8, std::make_shared<FileBytes>(std::move(path), offset), {}};
}

Float float_type(const mx::array& array) {
  if (array.dtype() == mx::float32) return Float::f32;
  if (array.dtype() == mx::float16) return Float::f16;
  if (array.dtype() == mx::bfloat16) return Float::bf16;
  throw std::invalid_argument("expected float32, float16 or bfloat16");
}

}  // namespace warmlm
