package stacktapreceiver

import (
	"sync"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
)

const (
	maxWaitingLogBytes = 1 << 20
	// Beside its message.
	logEntryBytes = 256
	flushTimeout  = 2 * time.Second
)

// logQueue keeps a Collector whose own log is stuck from holding up the restart or the end of stacktap.
type logQueue struct {
	mutex   sync.Mutex
	waiting []queuedEntry
	bytes   int
	dropped uint64
	// Not nil while entries are being written. It is closed when none are left.
	drained chan struct{}
}

type queuedEntry struct {
	zapcore.Entry
	fields []zap.Field
	core   zapcore.Core
}

func (q *logQueue) wrap(core zapcore.Core) zapcore.Core { return queuedCore{core, q} }

func (q *logQueue) push(entry queuedEntry) {
	q.mutex.Lock()
	defer q.mutex.Unlock()
	q.waiting, q.bytes = append(q.waiting, entry), q.bytes+len(entry.Message)+logEntryBytes
	for q.bytes > maxWaitingLogBytes {
		q.pop()
		q.dropped++
	}
	if q.drained == nil {
		q.drained = make(chan struct{})
		go q.drain()
	}
}

func (q *logQueue) pop() queuedEntry {
	entry := q.waiting[0]
	q.waiting, q.bytes = q.waiting[1:], q.bytes-len(entry.Message)-logEntryBytes
	return entry
}

func (q *logQueue) drain() {
	q.mutex.Lock()
	defer q.mutex.Unlock()
	for len(q.waiting) > 0 {
		entry, dropped := q.pop(), q.dropped
		q.dropped = 0
		q.mutex.Unlock()
		if dropped > 0 {
			zap.New(entry.core).Warn("Lines were dropped, because the log was not read", zap.Uint64("count", dropped))
		}
		entry.core.Check(entry.Entry, nil).Write(entry.fields...)
		q.mutex.Lock()
	}
	close(q.drained)
	q.drained = nil
}

// flush waits until all has been written, unless that takes too long.
func (q *logQueue) flush() {
	q.mutex.Lock()
	drained := q.drained
	q.mutex.Unlock()
	if drained != nil {
		select {
		case <-drained:
		case <-time.After(flushTimeout):
		}
	}
}

type queuedCore struct {
	zapcore.Core
	queue *logQueue
}

func (c queuedCore) With(fields []zap.Field) zapcore.Core { return c.queue.wrap(c.Core.With(fields)) }

func (c queuedCore) Check(entry zapcore.Entry, checked *zapcore.CheckedEntry) *zapcore.CheckedEntry {
	if !c.Enabled(entry.Level) {
		return checked
	}
	return checked.AddCore(entry, c)
}

func (c queuedCore) Write(entry zapcore.Entry, fields []zap.Field) error {
	c.queue.push(queuedEntry{entry, fields, c.Core})
	return nil
}
