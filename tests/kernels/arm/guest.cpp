// Runs the calls of the test process that started it, on that process's memory.
//
// A call's addresses mean nothing here, so the first touch of each page faults, and the page is then
// copied to the same address. After the call, the bytes that changed are written back.
#include <Python.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <iostream>
#include <mutex>
#include <sstream>
#include <unordered_map>

PyObject* PyInit__native();

constexpr long kPage = 4096;
int memory;
std::mutex borrowing;
std::unordered_map<char*, std::string> originals;

// The C library's clears whole lines with an instruction that QEMU cannot resume after a fault.
extern "C" void* memset(void* start, int byte, size_t count) noexcept {
  for (size_t i = 0; i < count; ++i) ((volatile char*)start)[i] = byte;
  return start;
}

void borrow(int, siginfo_t* fault, void*) {
  char* address = (char*)((long)fault->si_addr & -kPage);
  const std::lock_guard lock(borrowing);
  if (originals.contains(address)) return;
  // Filled elsewhere, so that no other thread sees it empty.
  void* page = mmap(nullptr, kPage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pread(memory, page, kPage, (long)address) != kPage) abort();
  originals[address].assign((char*)page, kPage);
  if (mremap(page, kPage, kPage, MREMAP_MAYMOVE | MREMAP_FIXED, address) != address) abort();
}

void give_back() {
  // A shorter stretch of unchanged bytes cannot be another allocation, which may have changed since.
  constexpr long kGap = 16;
  for (const auto& [page, original] : originals) {
    const bool changed = memcmp(page, original.data(), kPage);
    for (long start = 0; changed && start < kPage; ++start) {
      if (page[start] == original[start]) continue;
      long last = start;
      for (long i = start; i < kPage && i < last + kGap; ++i)
        if (page[i] != original[i]) last = i;
      if (pwrite(memory, page + start, last + 1 - start, (long)page + start) < 0) abort();
      start = last;
    }
    munmap(page, kPage);
  }
  originals.clear();
}

int main(int, char** arguments) {
  memory = atoi(arguments[1]);
  struct sigaction action = {};
  action.sa_sigaction = borrow, action.sa_flags = SA_SIGINFO;
  sigaction(SIGSEGV, &action, nullptr);

  const auto sets = PyInit__native()->definition->methods->function(nullptr, nullptr)->items;
  for (const auto& [name, set] : sets) std::cout << name << ',';
  PyObject* best = sets.at(0).second;
  std::cout << '\n';
  for (const auto& [name, constant] : best->items) std::cout << name << '=' << constant->text << ' ';
  std::cout << std::endl;

  for (std::string line, name, word; getline(std::cin, line); raised.clear()) {
    std::istringstream words(line);
    words >> name;
    std::vector<PyObject> numbers;
    while (words >> word) numbers.push_back({word});
    std::vector<PyObject*> given;
    for (PyObject& number : numbers) given.push_back(&number);
    const PyMethodDef* method = best->definition->methods;
    while (method->name != name) ++method;
    using Fast = PyObject* (*)(PyObject*, PyObject* const*, Py_ssize_t);
    Fast(method->function)(best, given.data(), given.size());
    give_back();
    std::cout << raised << std::endl;
  }
}
