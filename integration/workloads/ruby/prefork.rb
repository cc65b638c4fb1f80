# 100 forked workers share 4,000 methods, in chains of 200 calls, for so many seconds.

WORKERS = 100
METHODS = 4000
DEPTH = 200

module App
  METHODS.times do |number|
    body = ((number + 1) % DEPTH).zero? ? "turn = 0; turn += 1 while turn < 20_000" : "step_#{number + 1}"
    module_eval("def self.step_#{number}; #{body}; end", "app_#{number / DEPTH}", number % DEPTH + 1)
  end
end

def now
  Process.clock_gettime(Process::CLOCK_MONOTONIC)
end

gate, opener = IO.pipe
WORKERS.times do
  fork do
    opener.close
    gate.read
    deadline = now + ARGV[0].to_f
    App.send("step_#{rand(METHODS / DEPTH) * DEPTH}") while now < deadline
    exit!
  end
end
opener.close
Process.waitall
