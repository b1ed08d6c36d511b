// The Python module, warmlm.kernels._native.
#include <algorithm>
#include <string_view>

#include "bindings.h"
#include "cpu.h"
#include "pool.h"

using namespace warmlm;

static std::vector<const Tier*> fastest_of_each_name() {
  std::vector<const Tier*> tiers = supported_tiers();
  auto same_name = [](const Tier* a, const Tier* b) {
    return std::string_view(a->name) == b->name;
  };
  tiers.erase(std::unique(tiers.begin(), tiers.end(), same_name), tiers.end());
  return tiers;
}

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);
  m.def("tiers", fastest_of_each_name, nb::rv_policy::reference);
  m.def("variants", supported_tiers, nb::rv_policy::reference);
  m.def("cpu_variants", cpu_variants);
  m.def("set_threads", set_threads, nb::call_guard<nb::gil_scoped_release>());

  nb::class_<Tier> tier_class(m, "Tier");
  tier_class.def_ro("name", &Tier::name).def_ro("variant", &Tier::variant);
  bind_weights(m);
  bind_plan(m, tier_class);
}
