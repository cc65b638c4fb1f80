# An idle master that, at the test's word, forks workers that live a moment.

require_relative "oracle"

puts "ready"
$stdout.flush
$stdin.gets
40.times { Process.wait(fork { probe(30) }) }
