// Calls one kernel on files, so that an emulator can run it without Python.
// Usage: driver FUNCTION ARGUMENT..., where a pointer is `-` for null or a file, which is read and written back.
#include "kernels.cpp"

#include <fstream>
#include <iterator>
#include <map>
#include <string>

static std::map<std::string, std::string> files;

struct Argument {
    std::string text;

    operator int() const { return std::stoi(text); }
    operator int64_t() const { return std::stoll(text); }
    operator float() const { return std::stof(text); }

    template <class T> operator T *() const {
        if (text == "-") {
            return nullptr;
        }
        std::ifstream in(text, std::ios::binary);
        return (T *) files[text].assign(std::istreambuf_iterator<char>(in), {}).data();
    }
};

int main(int argc, char ** argv) {
    Argument a[10];
    for (int i = 2; i < argc; i++) {
        a[i - 2].text = argv[i];
    }
    const std::string name   = argv[1];
    int               result = 0;
    if (name == "encode") {
        result = encode(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9]);
    } else if (name == "decode") {
        decode(a[0], a[1], a[2], a[3]);
    } else if (name == "block_errors") {
        block_errors(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7]);
    } else if (name == "unrotate") {
        unrotate(a[0], a[1], a[2], a[3], a[4], a[5]);
    } else {
        scaled_lookup(a[0], a[1], a[2], a[3], a[4], a[5], a[6]);
    }
    for (const auto & file : files) {
        std::ofstream(file.first, std::ios::binary) << file.second;
    }
    return result;
}
