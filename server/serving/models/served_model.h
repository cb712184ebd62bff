#pragma once

#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "server/engine/engine.h"
#include "server/model/model.h"
#include "server/text/model_text.h"

namespace bitsift {

// A loaded model under its name, with the engine that runs it. All methods are thread-safe.
class ServedModel {
 public:
  ServedModel(std::string name, std::unique_ptr<Model> model, std::optional<ModelText> text,
              EngineOptions options = {})
      : name_(std::move(name)),
        model_(std::move(model)),
        text_(std::move(text)),
        engine_(*model_, this->text(), std::move(options)) {}

  const std::string& name() const { return name_; }
  const ModelInfo& info() const { return model_->info(); }
  const StepLimits& limits() const { return engine_.limits(); }
  // Null for a model with no tokenizer.
  const ModelText* text() const { return text_ ? &*text_ : nullptr; }
  Engine& engine() { return engine_; }

 private:
  std::string name_;
  std::unique_ptr<Model> model_;
  std::optional<ModelText> text_;
  Engine engine_;  // last, so that it stops first
};

}  // namespace bitsift
