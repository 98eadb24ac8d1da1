#pragma once

// The keys and names that say how a file is laid out.

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "packmul/gguf.hpp"

namespace packmul::gguf {

inline constexpr std::string_view alignment_key = "general.alignment";
inline constexpr std::string_view orig_shape_prefix = "comfy.gguf.orig_shape.";
inline constexpr std::string_view split_number_key = "split.no";
inline constexpr std::string_view split_count_key = "split.count";
inline constexpr std::string_view split_tensors_key = "split.tensors.count";
/// The same in all parts of one save: a Digest of their contents.
inline constexpr std::string_view save_id_key = "packmul.save_id";

/// Nothing if the key is absent. Any type of integer will do, but only from `least` to `most`.
std::optional<std::uint64_t> integer_at(const Metadata& metadata, std::string_view key,
                                        std::uint64_t least, std::uint64_t most);

/// Nothing unless the value is an array of integers.
std::optional<std::vector<std::int64_t>> as_shape(const Value& value);

std::uint32_t alignment_of(const Metadata& metadata);

/// 1 for a file that is not split. One that was merged from parts says 0.
std::uint64_t count_parts(const Metadata& metadata);

/// Whether all later parts must have this first part's id. A tool that splits a model anew copies
/// the id into its first part alone, and appends its own split keys, so that the id precedes them.
bool has_shared_save_id(const Metadata& first);

/// How the name of a part ends: "-00001-of-00003.gguf" for number 0 of 3.
std::string part_suffix(std::uint64_t number, std::uint64_t count);

/// "X.scale" for "X.weight". Other tensors have no scale.
std::optional<std::string> scale_name(std::string_view name);

}  // namespace packmul::gguf
