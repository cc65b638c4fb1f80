CACHE = []

def leak
  50_000.times { CACHE << "x" * 3999 }
end

def churn
  40_000.times { "y" * 49_999 }
end

leak
churn
# Garbage is live for `malloc` until it is collected.
GC.start
