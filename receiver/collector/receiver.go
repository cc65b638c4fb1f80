package stacktapreceiver

import (
	"context"
	"errors"
	"time"

	"go.opentelemetry.io/collector/component"
	"go.opentelemetry.io/collector/component/componentstatus"
	"go.opentelemetry.io/collector/consumer/xconsumer"
	"go.opentelemetry.io/collector/receiver"
	"go.opentelemetry.io/collector/receiver/receiverhelper"
	"go.opentelemetry.io/collector/receiver/receiverhelper/xreceiverhelper"
	"go.opentelemetry.io/collector/receiver/xreceiver"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
)

const (
	shortestPause = time.Second
	// A child that has run this long was healthy, and is replaced at once.
	longestPause = time.Minute
)

// profiler keeps one stacktap running from Start to Shutdown.
type profiler struct {
	id       component.ID
	block    []byte
	logger   *zap.Logger
	logs     *logQueue
	restarts metric.Int64Counter
	server   server

	stopSupervising context.CancelFunc
	// Where the supervisor leaves the running child, or nil, when it stops.
	lastChild chan *child
}

func newReceiver(_ context.Context, settings receiver.Settings, config component.Config, next xconsumer.Profiles) (xreceiver.Profiles, error) {
	block, blockErr := config.(*Config).encode()
	report, reportErr := xreceiverhelper.NewObsReport(receiverhelper.ObsReportSettings{
		ReceiverID:             settings.ID,
		Transport:              "unix",
		ReceiverCreateSettings: settings,
	})
	restarts, restartsErr := settings.MeterProvider.Meter(scopeName).Int64Counter(
		"otelcol_receiver_stacktap_restarts",
		metric.WithDescription("Times that stacktap was started again after it had ended by itself."),
		metric.WithUnit("{restart}"),
	)
	if err := errors.Join(blockErr, reportErr, restartsErr); err != nil {
		return nil, err
	}
	logs := &logQueue{}
	return &profiler{
		id:    settings.ID,
		block: block,
		// A line or a stack of this package says nothing about an event in stacktap.
		logger:   settings.Logger.WithOptions(zap.WithCaller(false), zap.AddStacktrace(zapcore.FatalLevel), zap.WrapCore(logs.wrap)),
		logs:     logs,
		restarts: restarts,
		server:   server{next: next, report: report},
	}, nil
}

// Start fails if the first stacktap does: what is missing then, such as a capability, will stay so.
func (p *profiler) Start(ctx context.Context, host component.Host) error {
	defer p.logs.flush()
	err := p.server.listen(func(err error) {
		componentstatus.ReportStatus(host, componentstatus.NewFatalErrorEvent(err))
	})
	if err != nil {
		return err
	}
	first, err := startChild(ctx, p.block, p.server.socket, p.logger)
	if err != nil {
		return errors.Join(err, p.server.close())
	}
	p.countRestarts(ctx, 0)
	ctx, p.stopSupervising = context.WithCancel(context.WithoutCancel(ctx))
	p.lastChild = make(chan *child, 1)
	go func() { p.lastChild <- p.supervise(ctx, host, first) }()
	return nil
}

func (p *profiler) supervise(ctx context.Context, host component.Host, running *child) *child {
	var pause time.Duration
	for {
		since := time.Now()
		select {
		case <-ctx.Done():
			return running
		case <-running.ended:
		}
		if time.Since(since) >= longestPause {
			pause = 0
		}
		for err := running.cause; err != nil; pause = longerPause(pause) {
			p.logger.Error("Starting stacktap again", zap.Error(err), zap.Duration("after", pause))
			componentstatus.ReportStatus(host, componentstatus.NewRecoverableErrorEvent(err))
			select {
			case <-ctx.Done():
				return nil
			case <-time.After(pause):
			}
			p.countRestarts(ctx, 1)
			if running, err = startChild(ctx, p.block, p.server.socket, p.logger); ctx.Err() != nil {
				return running
			}
		}
		componentstatus.ReportStatus(host, componentstatus.NewEvent(componentstatus.StatusOK))
	}
}

func longerPause(pause time.Duration) time.Duration {
	return min(max(2*pause, shortestPause), longestPause)
}

func (p *profiler) countRestarts(ctx context.Context, count int64) {
	p.restarts.Add(ctx, count, metric.WithAttributes(attribute.String("receiver", p.id.String())))
}

// Shutdown keeps the socket open until stacktap has sent its last interval.
func (p *profiler) Shutdown(ctx context.Context) error {
	if p.stopSupervising == nil {
		return nil
	}
	defer p.logs.flush()
	p.stopSupervising()
	p.stopSupervising = nil
	var err error
	if last := <-p.lastChild; last != nil {
		err = last.stop(ctx)
	}
	return errors.Join(err, p.server.close())
}
