// A program that tiers.cmake runs. It prints the fastest variant that this CPU can run, if any.
#include <cstdio>

#include "cpu.h"

int main() {
  const std::vector<const char*> variants = warmlm::cpu_variants();
  if (!variants.empty()) std::printf("%s", variants[0]);
}
