# A thread for each kind of wait. With `deadlock`, it prints Ruby's own backtraces.
require "socket"

FIRST, SECOND = Mutex.new, Mutex.new

def take(lock)
  lock.lock
end

def lock_forwards
  FIRST.synchronize { sleep 0.05 until SECOND.locked?; take(SECOND) }
end

def lock_backwards
  SECOND.synchronize { sleep 0.05 until FIRST.locked?; take(FIRST) }
end

def gil_spin
  nil while true
end

def network_read
  server = TCPServer.new("127.0.0.1", 0)
  TCPSocket.new("127.0.0.1", server.addr[1]).read(1)
end

def timer_sleep
  sleep 600
end

def child_process
  Process.wait(spawn("sleep", "600"))
end

def idle_queue
  Queue.new.pop
end

threads = [Thread.new { lock_forwards }, Thread.new { lock_backwards }]
unless ARGV.include?("deadlock")
  [:network_read, :timer_sleep, :child_process, :idle_queue].each { |name| Thread.new { send(name) } }
  sleep 0.2
  2.times { Thread.new { gil_spin } }
end
sleep 0.3
threads.each { |thread| puts "thread", thread.backtrace }
puts "ready"
$stdout.flush
sleep 600
