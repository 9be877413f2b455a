// Runs an exported model with TVM's runtime alone.
//
//   run_model MODEL.so [--time RUNS] INPUT.bin...
//
// Each input file holds one tensor's bytes in row-major order. The outputs go to output0.bin, output1.bin and so on.
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/shape.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/json.h>
#include <tvm/ffi/extra/module.h>
#include <tvm/ffi/function.h>

#include <algorithm>
#include <chrono>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <stdexcept>
#include <string>
#include <vector>

namespace ffi = tvm::ffi;
using ffi::json::Object;

static ffi::Function builtin(const char* name) { return ffi::Function::GetGlobalRequired(name); }

// The system's loader crashes on a truncated library, before any code in it could say so.
static ffi::Module load_library(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error("cannot open " + path);
  std::string magic(8, ' ');
  file.seekg(-8, std::ios::end).read(magic.data(), 8);
  if (magic != "TORCHTVM") throw std::runtime_error(path + " is truncated, or is not an exported model");
  return ffi::Module::LoadFromFile(std::filesystem::absolute(path).string());
}

static ffi::Module start_vm(const ffi::Module& library, DLDeviceType device) {
  const int pooled_allocator = 2;
  auto vm = (*library->GetFunction("vm_load_executable"))().cast<ffi::Module>();
  (*vm->GetFunction("vm_initialization"))(int(device), 0, pooled_allocator, int(kDLCPU), 0, pooled_allocator);
  return vm;
}

// A tensor for each of the manifest's "inputs" or "outputs".
static std::vector<ffi::Tensor> allocate(const ffi::Any& entries, DLDevice device) {
  std::vector<ffi::Tensor> tensors;
  for (const Object& entry : entries.cast<ffi::Array<Object>>()) {
    ffi::Shape shape(entry.at("shape").cast<ffi::Array<int64_t>>());
    DLDataType dtype = ffi::StringToDLDataType(entry.at("dtype").cast<ffi::String>());
    tensors.push_back(builtin("runtime.TVMTensorAllocWithScope")(shape, dtype, device, nullptr).cast<ffi::Tensor>());
  }
  return tensors;
}

static void read_tensor(const ffi::Tensor& tensor, const std::string& path) {
  std::vector<char> bytes(ffi::GetDataSize(tensor));
  if (std::filesystem::file_size(path) != bytes.size())
    throw std::runtime_error(path + " must hold " + std::to_string(bytes.size()) + " bytes");
  std::ifstream(path, std::ios::binary).read(bytes.data(), bytes.size());
  builtin("runtime.TVMTensorCopyFromBytes")(tensor, static_cast<void*>(bytes.data()), bytes.size());
}

static void write_tensor(const ffi::Tensor& tensor, const std::string& path) {
  std::vector<char> bytes(ffi::GetDataSize(tensor));
  builtin("runtime.TVMTensorCopyToBytes")(tensor, static_cast<void*>(bytes.data()), bytes.size());
  if (!std::ofstream(path, std::ios::binary).write(bytes.data(), bytes.size()))
    throw std::runtime_error("cannot write " + path);
}

// The best of five series. On a GPU a call only queues its work, so each series waits for the stream.
template <typename Run>
static double milliseconds(Run run, int runs, DLDevice device) {
  double best = 1e300;
  for (int series = 0; series < 5; series++) {
    auto start = std::chrono::steady_clock::now();
    for (int n = 0; n < runs; n++) run();
    builtin("runtime.Device_StreamSync")(device, 0);
    best = std::min(best, std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count());
  }
  return best / runs;
}

static void run_model(std::vector<std::string> words) {
  if (words.empty()) throw std::runtime_error("usage: run_model MODEL.so [--time RUNS] INPUT.bin...");
  int runs = words.size() > 2 && words[1] == "--time" ? std::stoi(words[2]) : 0;
  ffi::Module library = load_library(words[0]);
  words.erase(words.begin(), words.begin() + (runs ? 3 : 1));

  // Any VM can tell what the model takes, and on which device.
  auto text = (*start_vm(library, kDLCPU)->GetFunction("manifest"))().cast<ffi::String>();
  auto manifest = ffi::json::Parse(text).cast<Object>();
  auto signature = manifest.at("functions").cast<ffi::Array<Object>>()[0];
  DLDevice device{manifest.at("device").cast<ffi::String>() == "cuda" ? kDLCUDA : kDLCPU, 0};

  ffi::Module vm = start_vm(library, device.device_type);
  ffi::Function main_into = *vm->GetFunction("main_into");
  auto inputs = allocate(signature.at("inputs"), device), outputs = allocate(signature.at("outputs"), device);
  if (words.size() != inputs.size()) throw std::runtime_error("give " + std::to_string(inputs.size()) + " input files");
  for (size_t n = 0; n < inputs.size(); n++) read_tensor(inputs[n], words[n]);

  std::vector<ffi::AnyView> arguments(inputs.begin(), inputs.end());
  arguments.insert(arguments.end(), outputs.begin(), outputs.end());
  auto run = [&] {
    ffi::Any nothing;
    main_into.CallPacked(arguments.data(), arguments.size(), &nothing);
  };
  run();
  for (size_t n = 0; n < outputs.size(); n++) write_tensor(outputs[n], "output" + std::to_string(n) + ".bin");
  if (runs > 0) std::cout << milliseconds(run, runs, device) << " ms" << std::endl;
}

int main(int argc, char** argv) {
  try {
    run_model({argv + 1, argv + argc});
  } catch (const ffi::Error& error) {
    std::cerr << "error: " << error.message() << std::endl;
    return 1;
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << std::endl;
    return 1;
  }
}
