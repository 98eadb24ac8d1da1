#pragma once

#include <filesystem>
#include <vector>

#include "gguf/header.hpp"

namespace packmul::gguf {

/// The header of each file that a Writer makes, but for `data_start` and the part's size.
std::vector<Header> plan_parts(const std::filesystem::path& path, const Metadata& metadata,
                               std::vector<Tensor> tensors, const WriterOptions& options);

}  // namespace packmul::gguf
