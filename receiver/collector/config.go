package stacktapreceiver

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os/exec"
	"strings"
	"time"
)

const checkTimeout = time.Minute

// Config is the `stacktap` block, as the user wrote it.
type Config struct {
	Block map[string]any `mapstructure:",remain"`
}

// Validate asks stacktap, so that a mistake is reported in its words. That takes no privileges.
func (c *Config) Validate() error {
	block, err := c.encode()
	if err != nil {
		return err
	}
	path, err := findExecutable()
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(context.Background(), checkTimeout)
	defer cancel()
	check := exec.CommandContext(ctx, path, "receiver", "--log-level=error")
	check.Stdin = bytes.NewReader(block)
	check.WaitDelay = time.Second
	output, err := check.CombinedOutput()
	if message := strings.TrimSpace(string(output)); err != nil && message != "" {
		return errors.New(message)
	} else if err != nil {
		return fmt.Errorf("%s could not check the block: %w", path, err)
	}
	return nil
}

// encode gives the block as one line of JSON.
func (c *Config) encode() ([]byte, error) {
	line, err := json.Marshal(c.Block)
	if err != nil {
		return nil, fmt.Errorf("the block holds a value that stacktap has no use for: %w", err)
	}
	return append(line, '\n'), nil
}
