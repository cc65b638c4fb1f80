# YARD's documentation server, which renders each page anew.
require "yard"

YARD::CLI::Yardoc.run("--no-output", "--no-stats", "--no-progress", "--quiet", "#{RbConfig::CONFIG['rubylibdir']}/set.rb")
library = YARD::Server::LibraryVersion.new("set", nil, File.expand_path(".yardoc"))
run YARD::Server::RackAdapter.new({ "set" => [library] }, { single_library: true })
