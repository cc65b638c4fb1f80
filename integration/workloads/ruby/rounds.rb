# Sorts for ever, and writes one byte for each round, as rounds.c does.

def price(order)
  order * 7919 % 977
end

def rank
  (0...5000).sort_by { |order| price(order) }
end

loop do
  rank
  $stdout.syswrite(".")
end
