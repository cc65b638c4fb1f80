// Package stacktapreceiver runs the stacktap profiler as a receiver of the OpenTelemetry Collector.
//
// It knows nothing of profiling, or of the keys in its own block: it starts `stacktap receiver`,
// gives it the block, and passes on what comes back.
package stacktapreceiver

import (
	"go.opentelemetry.io/collector/component"
	"go.opentelemetry.io/collector/receiver"
	"go.opentelemetry.io/collector/receiver/xreceiver"
)

const scopeName = "stacktap/receiver/collector"

// NewFactory returns the factory of the `stacktap` receiver.
func NewFactory() receiver.Factory {
	return xreceiver.NewFactory(
		component.MustNewType("stacktap"),
		func() component.Config { return &Config{} },
		xreceiver.WithProfiles(newReceiver, component.StabilityLevelAlpha),
	)
}
