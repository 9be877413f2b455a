// Runs an exported model with TVM's runtime alone.
//
//   run_model MODEL.so [--time RUNS] INPUT.bin[:SHAPE]...
//   run_model MODEL.so (--call FUNCTION INPUT.bin[:SHAPE]... | --set STATE FILE | --get STATE FILE)...
//   run_model MODEL.so --check
//
// Each input file holds one tensor's bytes in row-major order. An input whose sizes vary needs its shape, as in
// ids.bin:2x17. The outputs go to output0.bin, output1.bin and so on, and where sizes vary their shapes are printed.
// --call names another function than main. --set and --get copy state from and to a file. They run in the given order.
// --check runs the sample calls in a file that was exported with a target, and compares them with eager's answers.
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
#include <regex>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

namespace ffi = tvm::ffi;
using ffi::json::Object;
using Words = std::vector<std::string>;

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

static ffi::Tensor empty_tensor(const Object& entry, ffi::Shape shape, DLDevice device) {
  DLDataType dtype = ffi::StringToDLDataType(entry.at("dtype").cast<ffi::String>());
  return builtin("runtime.TVMTensorAllocWithScope")(shape, dtype, device, nullptr).cast<ffi::Tensor>();
}

// `entry` is one of the manifest's "inputs" or "state_tensors". The model checks a shape against its ranges.
static ffi::Tensor read_tensor(const Object& entry, std::string path, DLDevice device) {
  std::vector<int64_t> shape;
  if (std::smatch given; std::regex_match(path, given, std::regex("(.*):([0-9]{1,9}(x[0-9]{1,9})*)"))) {
    std::istringstream extents(given[2]);
    for (std::string extent; std::getline(extents, extent, 'x');) shape.push_back(std::stoll(extent));
    path = given[1];
  } else if (auto fixed = entry.at("shape").try_cast<ffi::Array<int64_t>>()) {
    shape.assign(fixed->begin(), fixed->end());
  } else {
    throw std::runtime_error("the sizes of " + entry.at("name").cast<std::string>() + " vary; give " + path + ":SHAPE, as in 2x17");
  }
  auto tensor = empty_tensor(entry, ffi::Shape(shape), device);
  size_t size = ffi::GetDataSize(tensor);
  if (std::filesystem::file_size(path) != size) throw std::runtime_error(path + " must hold " + std::to_string(size) + " bytes");
  std::vector<char> bytes(size);
  std::ifstream(path, std::ios::binary).read(bytes.data(), size);
  builtin("runtime.TVMTensorCopyFromBytes")(tensor, static_cast<void*>(bytes.data()), size);
  return tensor;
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

static Object entry_named(const Object& manifest, const char* list, const std::string& what, const std::string& name) {
  std::string names;
  for (Object entry : manifest.count(list) ? manifest.at(list).cast<ffi::Array<Object>>() : ffi::Array<Object>()) {
    if (entry.at("name").cast<std::string>() == name) return entry;
    names += " " + entry.at("name").cast<std::string>();
  }
  throw std::runtime_error("the model has no " + what + " " + name + "; it has" + (names.empty() ? " none" : names));
}

// An output that follows from nms is padded, and another output holds its length.
static ffi::Tensor without_padding(const ffi::Array<Object>& entries, const std::vector<ffi::Tensor>& outputs, size_t n) {
  if (!entries[n].count("padded")) return outputs[n];
  auto padded = entries[n].at("padded").cast<Object>();
  std::vector<int64_t> shape(outputs[n].shape().begin(), outputs[n].shape().end());
  void* length = &shape[padded.at("axis").cast<int>()];
  builtin("runtime.TVMTensorCopyToBytes")(outputs[padded.at("length").cast<int>()], length, sizeof(int64_t));
  return builtin("runtime.TVMTensorCreateView")(outputs[n], ffi::Shape(shape), outputs[n].dtype(), 0).cast<ffi::Tensor>();
}

static void call(const ffi::Module& vm, const Object& signature, const Words& files, int runs, DLDevice device) {
  auto name = signature.at("name").cast<std::string>();
  auto entries = signature.at("inputs").cast<ffi::Array<Object>>();
  if (files.size() != entries.size()) throw std::runtime_error("give " + std::to_string(entries.size()) + " input files");
  std::vector<ffi::Tensor> inputs;
  for (size_t n = 0; n < files.size(); n++) inputs.push_back(read_tensor(entries[n], files[n], device));

  // The function allocates the outputs, and returns one tensor or an array of them.
  std::vector<ffi::AnyView> arguments(inputs.begin(), inputs.end());
  ffi::Any result;
  (*vm->GetFunction(name)).CallPacked(arguments.data(), arguments.size(), &result);
  ffi::Array<ffi::Tensor> returned;
  if (auto only = result.as<ffi::Tensor>()) returned.push_back(*only);
  else if (result != nullptr) returned = result.cast<ffi::Array<ffi::Tensor>>();
  std::vector<ffi::Tensor> outputs(returned.begin(), returned.end());
  entries = signature.at("outputs").cast<ffi::Array<Object>>();
  for (size_t n = 0; n < outputs.size(); n++) {
    std::string path = "output" + std::to_string(n) + ".bin";
    ffi::Tensor output = without_padding(entries, outputs, n);
    write_tensor(output, path);
    if (!vm->GetFunction(name + "_shapes") && !entries[n].count("padded")) continue;
    std::cout << path;
    for (int axis = 0; axis < output.ndim(); axis++) std::cout << (axis ? 'x' : ':') << output.size(axis);
    std::cout << std::endl;
  }

  // Its twin takes them as further arguments, and allocates nothing.
  ffi::Function into = *vm->GetFunction(name + "_into");
  arguments.insert(arguments.end(), outputs.begin(), outputs.end());
  auto run = [&] {
    ffi::Any nothing;
    into.CallPacked(arguments.data(), arguments.size(), &nothing);
  };
  if (runs > 0) std::cout << milliseconds(run, runs, device) << " ms" << std::endl;
}

static void run_model(Words words) {
  const std::runtime_error usage("usage: run_model MODEL.so (--check | [--time RUNS] STEP...), where a step is\n"
                                 "  [--call FUNCTION] INPUT.bin[:SHAPE]..., --set STATE FILE or --get STATE FILE");
  if (words.empty()) throw usage;
  int runs = words.size() > 2 && words[1] == "--time" ? std::stoi(words[2]) : 0;
  ffi::Module library = load_library(words[0]);
  words.erase(words.begin(), words.begin() + (runs ? 3 : 1));

  // Any VM can tell what the model takes, and on which device.
  auto text = (*start_vm(library, kDLCPU)->GetFunction("manifest"))().cast<ffi::String>();
  auto manifest = ffi::json::Parse(text).cast<Object>();
  DLDevice device{manifest.at("device").cast<ffi::String>() == "cuda" ? kDLCUDA : kDLCPU, 0};

  ffi::Module vm = start_vm(library, device.device_type);
  auto is_flag = [](const std::string& word) { return word.rfind("--", 0) == 0; };
  if (words.empty() || !is_flag(words[0])) words.insert(words.begin(), {"--call", "main"});
  for (auto start = words.begin(), end = start; start != words.end(); start = end) {
    end = std::find_if(start + 1, words.end(), is_flag);
    if (*start == "--check" && end - start == 1) {
      if (!manifest.count("samples")) throw std::runtime_error("the file holds no sample inputs; export it with a target");
      std::cout << (*vm->GetFunction("check"))().cast<std::string>() << "." << std::endl;
    } else if (*start == "--call" && end - start > 1) {
      call(vm, entry_named(manifest, "functions", "function", start[1]), {start + 2, end}, runs, device);
    } else if (*start == "--set" && end - start == 3) {
      Object entry = entry_named(manifest, "state_tensors", "state", start[1]);
      (*vm->GetFunction("set_state"))(start[1], read_tensor(entry, start[2], device));
    } else if (*start == "--get" && end - start == 3) {
      Object entry = entry_named(manifest, "state_tensors", "state", start[1]);
      ffi::Tensor tensor = empty_tensor(entry, entry.at("shape").cast<ffi::Shape>(), device);
      (*vm->GetFunction("get_state_into"))(start[1], tensor);
      write_tensor(tensor, start[2]);
    } else {
      throw usage;
    }
  }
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
