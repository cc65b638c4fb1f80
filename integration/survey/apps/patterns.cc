// Takes a compiler some seconds.
#include <regex>

bool is_order(const std::string &line) { return std::regex_search(line, std::regex("order [0-9]+")); }
