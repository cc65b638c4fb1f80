package stacktapreceiver

import (
	"bytes"
	"encoding/json"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
)

const maxLineBytes = 64 << 10

// logForwarder writes stacktap's standard error to the Collector's log, line by line.
type logForwarder struct {
	logger    *zap.Logger
	line      []byte
	lastError string
}

// levelFlag keeps stacktap from writing what the Collector would discard. Errors are always
// needed, to say why it has ended.
func levelFlag(logger *zap.Logger) string {
	return min(max(logger.Level(), zapcore.DebugLevel), zapcore.ErrorLevel).String()
}

func (f *logForwarder) Write(data []byte) (int, error) {
	for part := range bytes.Lines(data) {
		f.line = append(f.line, part[:min(len(part), maxLineBytes-len(f.line))]...)
		if part[len(part)-1] == '\n' {
			f.flush()
		}
	}
	return len(data), nil
}

func (f *logForwarder) flush() {
	line := bytes.TrimSpace(f.line)
	f.line = f.line[:0]
	if len(line) == 0 {
		return
	}
	var entry struct {
		Level      zapcore.Level
		Msg        string
		Suppressed uint64
	}
	if json.Unmarshal(line, &entry) != nil || entry.Msg == "" {
		// Only a crash writes plain text.
		entry.Level, entry.Msg = zapcore.ErrorLevel, string(line)
	}
	// Any higher level would end the Collector.
	if entry.Level >= zapcore.ErrorLevel {
		entry.Level, f.lastError = zapcore.ErrorLevel, entry.Msg
	}
	var fields []zap.Field
	if entry.Suppressed > 0 {
		fields = append(fields, zap.Uint64("suppressed", entry.Suppressed))
	}
	f.logger.Log(entry.Level, entry.Msg, fields...)
}
