// Searches a catalogue. The hot spot: `matches` compiles the query again for every title.
package main

import (
	"fmt"
	"log"
	"net/http"
	"regexp"
)

func matches(title, query string) bool {
	return regexp.MustCompile(`(?i)\b` + regexp.QuoteMeta(query) + `\w*`).MatchString(title)
}

func main() {
	titles := make([]string, 5000)
	for number := range titles {
		titles[number] = fmt.Sprintf("Lamp no. %d", number)
	}
	search := func(response http.ResponseWriter, request *http.Request) {
		found := 0
		for _, title := range titles {
			if matches(title, "lamp"+request.FormValue("q")) {
				found++
			}
		}
		fmt.Fprintln(response, found)
	}
	log.Fatal(http.ListenAndServe(":8080", http.HandlerFunc(search)))
}
