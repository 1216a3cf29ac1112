%% Before OTP 27 there are no documentation attributes, so an empty one stands in.
-if(?OTP_RELEASE >= 27).
-define(MODULEDOC(Text), -moduledoc(Text)).
-define(DOC(Text), -doc(Text)).
-else.
-define(MODULEDOC(Text), -compile([])).
-define(DOC(Text), -compile([])).
-endif.

%% Evaluates a call of the Elixir library, and gives its errors their Erlang form.
-define(RUN(Call),
    gpu_mat_terms:run({?MODULE, ?FUNCTION_NAME, ?FUNCTION_ARITY}, fun() -> Call end)
).
