// Prints the default back end and the usable ones, for tests that know the processor.

#include <iostream>
#include <packmul/backend.hpp>

int main() {
  std::cout << "default " << packmul::Backend().name() << " of";
  for (const packmul::Backend backend : packmul::backends()) std::cout << ' ' << backend.name();
  std::cout << ".\n";
}
