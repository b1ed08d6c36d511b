// Packed weights, as Python sees them. kernels/layers.py is the caller.
#include "../bindings.h"

#include <algorithm>
#include <cerrno>
#include <random>
#include <system_error>
#include <utility>

#include "../plan/bindings.h"
#include "../pool.h"
#include "jobs.h"
#include "memory.h"
#include "ops.h"
#include "pack.h"
#include "principal.h"

namespace warmlm {
namespace {

using Layer = const std::shared_ptr<Weights>&;

// The weights share the mapping itself, and not its Python object, which only a thread that holds
// the GIL could free.
struct MappedFile {
  MappedFile(int descriptor, size_t size, bool writable) {
    try {
      mapping = std::make_shared<Mapping>(descriptor, size, writable);
    } catch (const std::system_error& error) {
      errno = error.code().value();
      PyErr_SetFromErrno(PyExc_OSError);
      throw nb::python_error();
    }
  }

  // The view must not outlive this object.
  nb::object view() const {
    const int access = mapping->writable ? PyBUF_WRITE : PyBUF_READ;
    return nb::steal(PyMemoryView_FromMemory((char*)mapping->data, mapping->size, access));
  }

  std::shared_ptr<Mapping> mapping;
};

// Returns each format's mode, bits, columns in a block, and bytes in a block.
std::vector<std::tuple<const char*, int, int, int>> formats() {
  std::vector<std::tuple<const char*, int, int, int>> entries;
  for (const Format& format : kFormats) {
    entries.emplace_back(format.mode, format.layout.bits, format.block_columns, format.block_bytes);
  }
  return entries;
}

using Bytes = nb::ndarray<uint8_t, nb::c_contig>;
using ConstBytes = nb::ndarray<const uint8_t, nb::c_contig>;

// Calls a block of kernels/experts/packed.py, from whichever thread runs the pass. The block owns
// this object and outlives every pass, so no reference to it is counted here.
class PythonSupply : public ExpertSupply {
 public:
  explicit PythonSupply(nb::handle block) : block_(block) {}

  void request(const std::vector<int>& uses, const std::vector<int>& guesses) const override {
    nb::gil_scoped_acquire locked;
    block_.attr("request")(uses, guesses);
  }

  bool deliver(const std::vector<int>& uses, const std::vector<int>& parts,
               const Use& use) const override {
    nb::gil_scoped_acquire locked;
    for (nb::handle batch : block_.attr("deliver")(uses, parts)) {
      if (batch.is_none()) return false;
      const auto experts = nb::cast<std::vector<int>>(batch);
      nb::gil_scoped_release unlocked;
      use(experts);
    }
    return true;
  }

 private:
  const nb::handle block_;
};

// Like a mapping, it is shared without its Python object.
struct Supply {
  explicit Supply(nb::handle block) : supply(std::make_shared<PythonSupply>(block)) {}
  std::shared_ptr<const ExpertSupply> supply;
};

// Returns the step that starts to read the experts of a streamed layer, or nothing for any other.
std::optional<Op> request_for(const Op& layer) {
  const auto* routed = layer.run.target<ExpertsOp>();
  if (!routed || !routed->weights->streaming.supply) return std::nullopt;
  return Op{RequestOp{routed->weights}};
}

// Lets a request guess the next block's experts, given a step that may be that block's router.
void guess_with(Op& request, const Op& router, std::vector<float> bias) {
  auto* guessing = request.run.target<RequestOp>();
  const auto* linear = router.run.target<LinearOp>();
  if (!guessing || !linear || linear->weights->rows != guessing->weights->count) return;
  guessing->next_router = linear->weights;
  guessing->next_bias = std::move(bias);
}

// One layer's weights, which are read only if they must be packed. kernels/formats.py has checked
// the arrays against the format, whose `index` counts the entries of `formats`.
class Packer {
 public:
  Packer(const Tier& tier, int index, int columns, Array weight, MaybeArray scales,
         MaybeArray biases, std::vector<float> gains, bool may_round)
      : index(index),
        tier_(tier),
        source_{.affine_type = biases ? float_type(*biases) : Float::f16,
                .count = int(weight.size() / weight.shape(-2) / weight.shape(-1)),
                .rows = weight.shape(-2),
                .columns = columns,
                .may_round = may_round},
        arrays_(with_optional(with_optional({weight}, scales), biases)),
        gains_(std::move(gains)) {
    for (const mx::array& array : arrays_) array_bytes_.push_back(array.nbytes());
  }

  std::tuple<int, int, int> shape() const { return {source_.count, source_.rows, source_.columns}; }

  size_t bytes() const {
    const int panel_rows = tier_.matmul->panel_rows;
    const Geometry geometry =
        geometry_of(kFormats[index], source_.affine_type, source_.columns, panel_rows);
    return size_t(source_.count) * divide_up(source_.rows, panel_rows) * geometry.panel_bytes;
  }

  nb::bytes packed_bytes() {
    std::vector<uint8_t> panels(bytes());
    warmlm::pack(kFormats[index], read(), tier_.matmul->panel_rows, panels.data());
    return nb::bytes(panels.data(), panels.size());
  }

  // Returns a panel of made-up weights in this format. It changes whenever the layout does.
  nb::bytes layout_sample() const {
    const Format& format = kFormats[index];
    const int panel_rows = tier_.matmul->panel_rows;
    std::vector<uint8_t> noise(size_t(panel_rows) * format.block_bytes);
    std::ranges::generate(noise, [random = std::minstd_rand()]() mutable { return random() >> 8; });
    const Source source = {noise.data(), noise.data(),        noise.data(), source_.affine_type, 1,
                           panel_rows,   format.block_columns};
    std::vector<uint8_t> panel(
        geometry_of(format, source.affine_type, source.columns, panel_rows).panel_bytes);
    warmlm::pack(format, source, panel_rows, panel.data());
    return nb::bytes(panel.data(), panel.size());
  }

  // Packs one matrix, given its weight and any scales and biases. Any thread may call this.
  void pack_matrix(const std::vector<ConstBytes>& arrays, const Bytes& panels) const {
    std::vector<size_t> sizes;
    for (const ConstBytes& array : arrays) sizes.push_back(array.size() * source_.count);
    if (sizes != array_bytes_ || panels.size() * source_.count != bytes()) {
      throw std::invalid_argument("these arrays are not one matrix of the layer");
    }
    Source source = source_;
    source.count = 1;
    source.weights = arrays[0].data();
    if (arrays.size() > 1) source.scales = arrays[1].data();
    if (arrays.size() > 2) source.biases = arrays[2].data();
    nb::gil_scoped_release unlocked;
    const int panel_rows = tier_.matmul->panel_rows;
    if (source.rows % panel_rows) std::fill_n(panels.data(), panels.size(), 0);
    warmlm::pack(kFormats[index], source, panel_rows, panels.data());
  }

  // Returns weights whose matrices `supply` puts in `memory`, at `offsets`. The caller keeps both.
  std::shared_ptr<Weights> streamed(const Supply& supply, int part, const Bytes& memory,
                                    const nb::ndarray<int64_t, nb::c_contig>& offsets) {
    const auto weights = finish(source_, {memory.data(), [](uint8_t*) {}});
    weights->streaming = {supply.supply, part, offsets.data()};
    return weights;
  }

  std::shared_ptr<Weights> pack() { return finish(read(), nullptr); }

  std::shared_ptr<Weights> pack_into(const MappedFile& file, size_t offset) {
    if (!file.mapping->writable) throw std::invalid_argument("the mapping is read-only");
    return finish(read(), place_in(file, offset));
  }

  std::shared_ptr<Weights> find_in(const MappedFile& file, size_t offset) {
    return finish(source_, place_in(file, offset));
  }

  const int index;

 private:
  Source read() {
    if (arrays_.empty()) throw std::logic_error("these weights are packed already");
    for (mx::array& array : arrays_) array = mx::contiguous(array);
    nb::gil_scoped_release unlocked;
    mx::eval(arrays_);
    Source source = source_;
    source.weights = arrays_[0].data<uint8_t>();
    if (arrays_.size() > 1) source.scales = arrays_[1].data<uint8_t>();
    if (arrays_.size() > 2) source.biases = arrays_[2].data<uint8_t>();
    return source;
  }

  std::shared_ptr<uint8_t> place_in(const MappedFile& file, size_t offset) const {
    if (offset + bytes() > file.mapping->size) throw std::invalid_argument("the file is too short");
    return {file.mapping, file.mapping->data + offset};
  }

  std::shared_ptr<Weights> finish(const Source& source, std::shared_ptr<uint8_t> memory) {
    const std::vector<mx::array> arrays = std::exchange(arrays_, {});  // freed on return
    nb::gil_scoped_release unlocked;
    return std::make_shared<Weights>(tier_, kFormats[index], source, gains_, std::move(memory));
  }

  const Tier& tier_;
  const Source source_;  // without its pointers
  std::vector<mx::array> arrays_;
  std::vector<size_t> array_bytes_;
  const std::vector<float> gains_;
};

void take_directions(Weights& weights, const nb::ndarray<const float, nb::c_contig>& directions) {
  set_principal(weights, {directions.data(), directions.data() + directions.size()});
}

mx::array embed(Layer weights, Array ids) {
  return apply(EmbeddingOp{weights}, Role::one_row, {ids},
               with_width(ids.shape(), weights->columns));
}

mx::array linear(Layer weights, Array x, MaybeArray bias) {
  return apply(LinearOp{weights}, Role::one_row, with_optional({x}, bias),
               with_width(x.shape(), weights->rows));
}

mx::array route(Layer weights, Array x, Array experts, MaybeArray bias) {
  return apply(ExpertsOp{weights}, Role::one_row, with_optional({x, experts}, bias),
               with_width(x.shape(), experts.shape(-1) * weights->rows));
}

mx::array per_head(Layer weights, Array x) {
  return apply(PerHeadOp{weights}, Role::one_row, {x},
               with_width(x.shape(), weights->count * weights->rows));
}

mx::array transposed_per_head(Layer weights, Array x) {
  return apply(TransposedPerHeadOp{weights}, Role::one_row, {x},
               with_width(x.shape(), weights->count * weights->columns));
}

}  // namespace

void bind_weights(nb::module_& m) {
  nb::class_<Weights>(m, "Weights")
      .def_prop_ro("nbytes", &Weights::bytes)
      .def_ro("columns", &Weights::columns)
      .def("set_principal", take_directions)
      .def("embed", embed)
      .def("linear", linear, "x"_a, "bias"_a.none())
      .def("route", route, "x"_a, "experts"_a, "bias"_a.none())
      .def("per_head", per_head)
      .def("transposed_per_head", transposed_per_head);
  m.def("formats", formats);

  nb::class_<MappedFile>(m, "Mapping")
      .def(nb::init<int, size_t, bool>(), "descriptor"_a, "size"_a, "writable"_a)
      .def("view", &MappedFile::view)
      .def("release", [](const MappedFile& file, size_t offset, size_t bytes) {
        file.mapping->release(offset, bytes);
      });
  m.def("file_bytes", [](const nb::bytes& path, size_t offset, int rows, int row_bytes) {
    return file_bytes(path.c_str(), offset, rows, row_bytes);
  });
  nb::class_<Supply>(m, "Supply").def(nb::init<nb::handle>());
  m.def("request_for", request_for);
  m.def("guess_with", guess_with);
  m.def("is_request", [](const Op& op) { return op.run.target<RequestOp>() != nullptr; });
  m.def("thread_count", thread_count);
  m.def("lost_mappings", lost_mappings);

  nb::class_<Packer>(m, "Packer")
      .def(nb::init<const Tier&, int, int, Array, MaybeArray, MaybeArray, std::vector<float>,
                    bool>(),
           "tier"_a, "format"_a, "columns"_a, "weight"_a, "scales"_a.none(), "biases"_a.none(),
           "gains"_a, "may_round"_a)
      .def_ro("format", &Packer::index)
      .def_prop_ro("shape", &Packer::shape)
      .def_prop_ro("nbytes", &Packer::bytes)
      .def("packed_bytes", &Packer::packed_bytes)
      .def("layout_sample", &Packer::layout_sample)
      .def("pack_matrix", &Packer::pack_matrix, "arrays"_a, "panels"_a.noconvert())
      .def("streamed", &Packer::streamed, "supply"_a, "part"_a, "memory"_a.noconvert(),
           "offsets"_a.noconvert())
      .def("pack", &Packer::pack)
      .def("pack_into", &Packer::pack_into)
      .def("find_in", &Packer::find_in);
}

}  // namespace warmlm
