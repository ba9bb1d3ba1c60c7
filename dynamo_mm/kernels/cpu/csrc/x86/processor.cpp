// Which of the x86 levels this processor runs, and how it spins.
#include "jobs.h"
#include "team.h"

std::vector<Offer> runnable_sets() {
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
  std::vector<Offer> sets;
  if (vnni && __builtin_cpu_supports("avx512bf16")) sets.push_back({"AVX-512 BF16", &kAvx512Bf16});
  if (vnni) sets.push_back({"AVX-512 VNNI", &kAvx512Vnni});
  if (avx512) sets.push_back({"AVX-512", &kAvx512});
  if (avx2 && __builtin_cpu_supports("avxvnni")) sets.push_back({"AVX-VNNI", &kAvxVnni});
  if (avx2) sets.push_back({"AVX2", &kAvx2});
  return sets;
}

void relax() { __builtin_ia32_pause(); }
