#include "library.h"

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <stdexcept>
#include <system_error>

namespace device {
namespace {

// Whether the loader made this page read-only once it had filled in the addresses.
bool IsSealed(ElfW(Addr) page) {
  auto covers = [](dl_phdr_info* object, size_t, void* wanted) {
    auto page = *static_cast<ElfW(Addr)*>(wanted);
    for (int i = 0; i < object->dlpi_phnum; ++i) {
      const auto& segment = object->dlpi_phdr[i];
      ElfW(Addr) start = object->dlpi_addr + segment.p_vaddr, mask = -getpagesize();
      bool inside = (start & mask) <= page && page < ((start + segment.p_memsz) & mask);
      if (segment.p_type == PT_GNU_RELRO && inside) return 1;
    }
    return 0;
  };
  return dl_iterate_phdr(covers, &page) != 0;
}

void Protect(ElfW(Addr) page, int access) {
  if (mprotect(reinterpret_cast<void*>(page), getpagesize(), access) != 0) {
    throw std::system_error(errno, std::generic_category(), "mprotect");
  }
}

void WriteSlot(ElfW(Addr) slot, void* address) {
  ElfW(Addr) page = slot & -static_cast<ElfW(Addr)>(getpagesize());
  bool sealed = IsSealed(page);
  if (sealed) Protect(page, PROT_READ | PROT_WRITE);
  __atomic_store_n(reinterpret_cast<void**>(slot), address, __ATOMIC_RELEASE);
  if (sealed) Protect(page, PROT_READ);
}

}  // namespace

Library::Library(const std::string& path)
    : path_(path), handle_(dlopen(path.c_str(), RTLD_NOW | RTLD_NOLOAD)) {
  if (!handle_) throw std::runtime_error(path + " is not loaded");
}

void* Library::Address(const char* symbol) const {
  void* address = dlsym(handle_, symbol);
  if (!address) throw std::runtime_error(path_ + " cannot reach " + symbol);
  return address;
}

void Library::WriteSlots(const char* symbol, void* address) const {
  link_map* object = nullptr;
  if (dlinfo(handle_, RTLD_DI_LINKMAP, &object) != 0) throw std::runtime_error(dlerror());
  auto entry = [&](ElfW(Sxword) tag) -> ElfW(Addr) {
    for (auto* each = object->l_ld; each->d_tag != DT_NULL; ++each) {
      if (each->d_tag == tag) return each->d_un.d_ptr;
    }
    return 0;
  };
  auto* names = reinterpret_cast<const char*>(entry(DT_STRTAB));
  auto* symbols = reinterpret_cast<const ElfW(Sym)*>(entry(DT_SYMTAB));
  auto* slots = reinterpret_cast<const ElfW(Rela)*>(entry(DT_JMPREL));
  for (size_t i = 0, count = entry(DT_PLTRELSZ) / sizeof(*slots); i < count; ++i) {
    if (std::strcmp(names + symbols[ELF64_R_SYM(slots[i].r_info)].st_name, symbol) == 0) {
      return WriteSlot(object->l_addr + slots[i].r_offset, address);
    }
  }
  throw std::runtime_error(path_ + " does not import " + symbol);
}

}  // namespace device
