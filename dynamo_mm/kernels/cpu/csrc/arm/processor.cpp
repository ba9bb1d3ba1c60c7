// Which of the ARM levels this processor runs, and how it spins.
#ifdef __APPLE__
#include <sys/sysctl.h>
#else
#include <sys/auxv.h>
#endif

#include "jobs.h"
#include "team.h"

#ifdef __APPLE__
static bool has(const char* feature) {
  int value = 0;
  size_t size = sizeof value;
  return !sysctlbyname(feature, &value, &size, nullptr, 0) && value;
}
#endif

std::vector<Offer> runnable_sets() {
#ifdef __APPLE__
  const bool dotprod = has("hw.optional.arm.FEAT_DotProd"), i8mm = has("hw.optional.arm.FEAT_I8MM");
#else
  // HWCAP_ASIMDDP and HWCAP2_I8MM, which older C libraries do not name.
  const bool dotprod = getauxval(AT_HWCAP) & 1 << 20, i8mm = getauxval(AT_HWCAP2) & 1 << 13;
#endif
  std::vector<Offer> sets;
  if (dotprod && i8mm) sets.push_back({"NEON i8mm", &kNeonI8mm});
  if (dotprod) sets.push_back({"NEON dotprod", &kNeonDotprod});
  sets.push_back({"NEON", &kNeon});
  return sets;
}

// Most cores ignore `yield`, where this pauses about as long as x86 does.
void relax() { asm volatile("isb"); }
