"""Small Go templates of our own, in the styles of Ollama's library."""

# It has no system role, and leaves a last reply open.
TURNS = """
{{- range $i, $m := .Messages }}
  {{- $more := gt (len (slice $.Messages $i)) 1 }}
  {{- if eq $m.Role "assistant" }}<turn>model
{{ $m.Content }}{{ if $more }}</turn>
{{ end }}
  {{- else if ne $m.Role "tool" }}<turn>user
{{ $m.Content }}</turn>
{{ if not $more }}<turn>model
{{ end }}
  {{- end }}
{{- end }}"""

# It closes every message, and always opens a reply.
AGENT = """
{{- if or .System .Tools }}<|im_start|>system
{{ .System }}{{ range .Tools }}
{{ .Function }}{{ end }}<|im_end|>
{{ end }}
{{- range .Messages }}
  {{- if eq .Role "system" }}{{ continue }}{{ end }}<|im_start|>{{ .Role }}
{{ with .Thinking }}<think>{{ . }}</think>{{ end }}{{ .Content }}
  {{- range .ToolCalls }}<tool_call>
{"name": {{ json .Function.Name }}, "arguments": {{ .Function.Arguments }}}
</tool_call>{{ end }}<|im_end|>
{{ end }}<|im_start|>assistant
{{ if .Think }}<think>{{ else }}<think></think>{{ end }}"""

# It has no .Messages, so it is run once for each turn.
ONE_TURN = "{{ with .System }}[{{ . }}]{{ end }}{{ with .Prompt }}Q: {{ . }}</q>{{ end }}A: {{ .Response }}</a>"
