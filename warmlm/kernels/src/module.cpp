// The Python module, warmlm.kernels._native.
#include "bindings.h"
#include "pool.h"

using namespace warmlm;

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);
  m.def("tiers", supported_tiers, nb::rv_policy::reference);
  m.def("set_threads", set_threads, nb::call_guard<nb::gil_scoped_release>());

  nb::class_<Tier> tier_class(m, "Tier");
  tier_class.def_ro("name", &Tier::name).def_ro("variant", &Tier::variant);
  bind_weights(m, tier_class);
  bind_plan(m, tier_class);
}
