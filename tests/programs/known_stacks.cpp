// A template, a lambda and a stripped library. The headers make its debug information too large for the collector.
#include <chrono>
#include <regex>
#include <vector>

extern "C" void stripped_work();

namespace mesh {
template <class Work> __attribute__((noinline)) void repeat(Work work)
{
    for (auto end = std::chrono::steady_clock::now() + std::chrono::milliseconds(700); std::chrono::steady_clock::now() < end;)
        work();
}
}

int main(int, char **words)
{
    std::vector<double> cells(100000, 1.5);
    mesh::repeat([&] {
        for (size_t i = 1; i < cells.size(); i++) cells[i] = cells[i - 1] / 3 + 1; // relaxing line
    });
    mesh::repeat(stripped_work);
    return std::regex_match(words[0], std::regex("no such name")) || cells.back() < 0;
}
